"""Evaluates what depends on constants alone, and computes equal nodes once."""

from __future__ import annotations

from collections.abc import Hashable, Mapping
from dataclasses import replace

from tilefit.ir.address import points
from tilefit.ir.graph import Compute, Graph, Load, Tensor, constant
from tilefit.ir.index import estimate
from tilefit.ir.reduction import Reduce
from tilefit.ir.scalar import Const, Scalar, keeping_checks
from tilefit.ir.term import Term, find, rewrite
from tilefit.reference.interpreter import run_node

_ALWAYS_WORTH_STORING = 1024


def evaluate(node: Compute) -> Tensor | None:
    """The node's result as a constant, if it is one."""
    if all(operand.data is not None for operand in node.operands) and node.is_static:
        return constant(run_node(node, {}, {}))
    return None


def _redirect(
    body: Scalar, sources: Mapping[Tensor, Tensor], uniform: Mapping[Tensor, Scalar]
) -> Scalar:
    def step(term: Term) -> Scalar | None:
        if isinstance(term, Load) and term.tensor in uniform:
            return keeping_checks(uniform[term.tensor], [rewrite(i, step) for i in term.indices])
        if isinstance(term, Load) and term.tensor in sources:
            return sources[term.tensor][[rewrite(index, step) for index in term.indices]]
        return None

    return rewrite(body, step)


def _only_spreads(node: Compute) -> bool:
    """Whether storing the result would cost more than computing it where it is used."""
    operands = sum(estimate(operand.size) for operand in node.operands)
    allowance = 0 if isinstance(node.body, Load) else _ALWAYS_WORTH_STORING
    return points(node.axes) > operands + allowance and not find(Reduce, node.body)


def fold(graph: Graph) -> Graph:
    sources: dict[Tensor, Tensor] = {}
    first: dict[Hashable, Tensor] = {}
    uniform: dict[Tensor, Scalar] = {}
    bases = {node.base for node in graph.nodes}

    def visit(node: Compute) -> Compute:
        # The node stays, in case it is pinned or a base. Otherwise it ends up unused.
        node = replace(node, body=_redirect(node.body, sources, uniform))
        if isinstance(node.body, Const) and node.is_plain and node.result.dtype is node.body.dtype:
            uniform[node.result] = node.body
        base = node.base and sources.get(node.base, node.base)
        key = (node.result.dtype, node.result.shape, node.indices, node.body, base)
        same = first.get(key) or (
            None if _only_spreads(node) else evaluate(replace(node, base=base))
        )
        if same:
            sources[node.result] = first[key] = same
        elif node.result not in bases:
            first[key] = node.result
        return node

    return graph.map(visit)
