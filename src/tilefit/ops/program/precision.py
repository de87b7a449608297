"""Decides which narrow floats are rounded, so that all readers of a tensor see one value.

Arithmetic on f16 and its kind is done in f32, and only a store rounds by itself. A pass that
substitutes a node into its readers would hand them the unrounded value. So every node rounds its
own body, unless one op alone reads it, and only for arithmetic that ends in the same type.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Sequence
from dataclasses import replace
from functools import cache, partial

from tilefit.ir.dtypes import DType
from tilefit.ir.graph import Compute, Graph, Load, Tensor
from tilefit.ir.narrow_floats import is_stored, map_moved, moved, rounded
from tilefit.ir.reduction import MAX, MAX_NUMBER, MIN, MIN_NUMBER, PRODUCT, SUM, Reduce
from tilefit.ir.scalar import ARITHMETIC, TRANSCENDENTAL, Apply, Const, Scalar, Within
from tilefit.ir.term import Term, rewrite, walk

# What these give changes little when an operand does. A select's condition has passed a comparison.
_CONTINUOUS = {*ARITHMETIC, *TRANSCENDENTAL, "select"}
_CONTINUOUS_REDUCERS = (SUM, PRODUCT, MAX, MIN, MAX_NUMBER, MIN_NUMBER)


def place_roundings(graphs: Sequence[Graph]) -> list[Graph]:
    """These are all the graphs of a function. Several may have a copy of one node."""
    nodes = {n.result: n for graph in graphs for n in graph.nodes if isinstance(n, Compute)}
    if not any(x.dtype.encoding for node in nodes.values() for x in (node.result, *node.operands)):
        return list(graphs)
    exact = _exact_tensors(nodes, {tensor for graph in graphs for tensor in graph.pinned})

    @cache
    def placed(node: Compute) -> Compute:
        body, dtype = rewrite(node.body, _without_rounded_load), node.result.dtype
        if dtype.encoding:
            body = map_moved(body, dtype, partial(_rounded_constant, dtype=dtype))
            if node.result in exact and not _only_moves(node):
                body = rounded(body, dtype)
        return node if body is node.body else replace(node, body=body)

    return [graph.map(placed) for graph in graphs]


def _exact_tensors(nodes: dict[Tensor, Compute], pinned: Collection[Tensor]) -> set[Tensor]:
    """Those whose readers must see a value of the tensor's own type."""
    readers: defaultdict[Tensor, list[Compute]] = defaultdict(list)
    for node in nodes.values():
        for tensor in dict.fromkeys(access.tensor for access in node.loads):
            readers[tensor].append(node)
    read = [x for x in readers if x.dtype.encoding and x in nodes]
    pending = [x for x in read if not _is_link_of_chain(x, readers, pinned)]
    exact = set(pending)
    while pending:  # a view stays a view, and has its source rounded
        view = nodes.get(pending.pop())
        if view and _only_moves(view):
            sources = {x.tensor for x in moved(view.body, view.result.dtype) if isinstance(x, Load)}
            pending += sources - exact
            exact |= sources
    return exact


def _is_link_of_chain(
    tensor: Tensor, readers: dict[Tensor, list[Compute]], pinned: Collection[Tensor]
) -> bool:
    """Whether its one reader is an op that makes of it, by arithmetic, one tensor of its type.

    An op may have several nodes, with f32 tensors between them, as a softmax does.
    """
    origins, inside, results = readers[tensor][0].origins, [tensor], set()
    for source in inside:
        if source in pinned:
            return False
        for node in readers.get(source, ()):
            if node.origins != origins or not _is_continuous(node, source):
                return False
            if node.result.dtype is tensor.dtype:
                results.add(node.result)
            elif node.result.dtype is not tensor.dtype.compute:
                return False
            elif node.result not in inside:
                inside.append(node.result)
    return len(results) == 1


def _is_continuous(node: Compute, source: Tensor) -> bool:
    """Whether nothing that comes from `source` is compared, cast, or used as an index."""
    body, derived = node.body, set[Term | int]()
    if isinstance(body, Apply) and body.op == f"round_{node.result.dtype}":
        body = body if _without_rounded_load(body) is not None else body.operands[0]
    for term in walk(body):
        if isinstance(term, Load) and term.tensor is source:
            derived.add(term)
        elif not derived.isdisjoint(term.children):
            match term:
                case Apply(op) if op in _CONTINUOUS:
                    derived.add(term)
                case Reduce(reducer) if reducer in _CONTINUOUS_REDUCERS:
                    derived.add(term)
                case Within():
                    derived.add(term)
                case _:
                    return False
    return True


def _only_moves(node: Compute) -> bool:
    dtype = node.result.dtype
    if isinstance(node.body, Apply) and node.body.op == f"round_{dtype}":
        return False
    return all(isinstance(x, Const) or is_stored(x, dtype) for x in moved(node.body, dtype))


def _rounded_constant(value: Scalar, dtype: DType) -> Scalar:
    return rounded(value, dtype) if isinstance(value, Const) else value


def _without_rounded_load(term: Term) -> Scalar | None:
    """Rounding a load to its own type only asks that the tensor be exact, which it will be."""
    match term:
        case Apply(op, (Load(tensor) as access,)) if op == f"round_{tensor.dtype}":
            return rewrite(access, _without_rounded_load)
    return None
