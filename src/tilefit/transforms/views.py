"""Inlines the nodes that only move or pad elements into their readers' indices."""

from __future__ import annotations

from dataclasses import replace

from tilefit.ir.address import only_axes
from tilefit.ir.graph import Compute, Graph, Load, Tensor
from tilefit.ir.index import Division
from tilefit.ir.scalar import Const, Dynamic, IndexValue, Scalar, Within
from tilefit.ir.term import Term, find, rewrite, substitute, walk

_MOST_DIVISIONS = 12


def element_at(node: Compute, body: Scalar, indices: tuple[Term | int, ...]) -> Scalar:
    """`body`, which is that of a plain node, at the given element."""
    moving = (index for index, own in zip(indices, node.indices, strict=True) if own != 0)
    return substitute(body, dict(zip(only_axes(node.indices), moving, strict=True)))


def _is_view(node: Compute) -> bool:
    return (
        node.is_plain
        and all(
            isinstance(term, Load | Const | IndexValue | Within)
            for term in walk(node.body)
            if isinstance(term, Scalar)
        )
        and not find(Dynamic, node.body)
        and len(node.loads) <= 1
        # A chain of unrelated reshapes would grow its indices without end.
        and len(find(Division, node.body)) <= _MOST_DIVISIONS
    )


def inline_views(graph: Graph) -> Graph:
    views: dict[Tensor, Compute] = {}

    def step(term: Term) -> Scalar | None:
        if isinstance(term, Load) and term.tensor in views:
            view = views[term.tensor]
            return element_at(view, view.body, tuple(rewrite(i, step) for i in term.indices))
        return None

    nodes = []
    for node in graph.nodes:
        node = replace(node, body=rewrite(node.body, step))
        nodes.append(node)
        if _is_view(node):
            views[node.result] = node
    return graph.with_nodes(nodes)
