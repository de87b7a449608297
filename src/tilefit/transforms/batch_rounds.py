"""Computes a product for all rounds of a counted loop at once, where it only reads a round's row.

A recurrent cell's product with its input is one. For one row, it waits for its weights to load.
"""

from __future__ import annotations

from collections.abc import Set
from dataclasses import replace

from tilefit.ir.address import axes_over, only_axes, points
from tilefit.ir.evaluation import estimate
from tilefit.ir.graph import (
    Compute,
    Graph,
    Load,
    Node,
    Tensor,
    needed_by,
    plain_compute,
    symbols_of,
)
from tilefit.ir.index import Index, Symbol, at_most
from tilefit.ir.reduction import Reduce
from tilefit.ir.scalar import Scalar
from tilefit.ir.term import Term, find, rewrite, substitute, walk

_MOST_ROWS = 8  # with more, a round's own product is fast
_MOST_GROWTH = 16  # of all rounds' results, over the tensor whose rows they read


def batch_rounds(
    graph: Graph,
    counter: Symbol,
    count: Index,
    changing: Set[Tensor],
    invariant: Set[Symbol],
) -> Graph:
    """`changing` are the inputs that differ between rounds, and `invariant` symbols do not.

    The new nodes are the same in every round, so hoisting then takes them out.
    """
    if any(counter in find(Symbol, need.violation) for need in graph.requirements):
        return graph  # it may be what keeps a row in range
    varying, counted = {x for x in graph.inputs if x in changing}, dict[Tensor, Compute]()
    allowed = {counter, *invariant}
    for node in graph.nodes:
        if not varying.isdisjoint(node.operands) or not allowed.issuperset(symbols_of(node)):
            varying.add(node.result)
        elif not counted.keys().isdisjoint(node.operands) or _mentions(node, counter):
            if isinstance(node, Compute) and node.is_plain and not _sized_by(node, counter):
                counted[node.result] = node
            else:
                varying.add(node.result)
    products = {x for x, node in counted.items() if _pays(node, counted, count)}
    needed = {node.result for node in needed_by(products, list(counted.values()))}
    stacks: dict[Tensor, Tensor] = {}
    nodes: list[Node] = []
    for node in graph.nodes:
        if node.result in needed:
            nodes.append(_for_all(counted[node.result], counter, count, stacks))
            stacks[node.result] = nodes[-1].result
        if node.result in products:
            row = stacks[node.result][counter, *counted[node.result].indices]
            node = replace(counted[node.result], body=row)
        nodes.append(node)
    return graph.with_nodes(nodes) if products else graph


def _mentions(node: Node, counter: Symbol) -> bool:
    indexes = isinstance(node, Compute) and counter in find(Symbol, node.body, *node.indices)
    return indexes or _sized_by(node, counter)


def _sized_by(node: Node, counter: Symbol) -> bool:
    terms = walk(node.body, *node.axes) if isinstance(node, Compute) else ()
    extents = [extent for term in terms for extent in term.extents]
    return counter in find(Symbol, *extents, *node.result.shape)


def _pays(node: Compute, counted: dict[Tensor, Compute], count: Index) -> bool:
    k = max((points(x.axes) for x in find(Reduce, node.body)), default=0)
    rows = [x for x in node.operands if x in counted]
    if not k or len(node.loads) < 2 or any(estimate(x.size) > _MOST_ROWS * k for x in rows):
        return False
    sources = (
        x for each in needed_by([node.result], list(counted.values())) for x in each.operands
    )
    return any(
        x not in counted
        and any(at_most(count, extent) for extent in x.shape)
        and estimate(count * node.result.size) <= _MOST_GROWTH * estimate(x.size)
        for x in sources
    )


def _for_all(node: Compute, counter: Symbol, count: Index, stacks: dict[Tensor, Tensor]) -> Compute:
    result = Tensor(node.result.dtype, (count, *node.result.shape))
    round_, *at = axes_over("i", result.shape)
    body = substitute(node.body, dict(zip(node.axes, only_axes(at), strict=True)))

    def step(term: Term) -> Scalar | Index | None:
        if isinstance(term, Load) and term.tensor in stacks:
            return stacks[term.tensor][round_, *(rewrite(index, step) for index in term.indices)]
        return round_ if term is counter else None

    return plain_compute(result, rewrite(body, step), node.origins)
