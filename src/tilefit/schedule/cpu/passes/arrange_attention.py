"""Lays out what a CPU's attention reads: plain f32 keys and values, and masks along the queries."""

from __future__ import annotations

from dataclasses import replace

from tilefit.ir.address import axes_in, contiguous_run
from tilefit.ir.dtypes import F32
from tilefit.ir.graph import Compute, Graph, Load
from tilefit.ir.index import Axis
from tilefit.ir.patterns.attention import Attention
from tilefit.ir.reduction import Reduce
from tilefit.ir.scalar import Dynamic, Scalar
from tilefit.ir.term import Term, find, rewrite
from tilefit.transforms.outline import Outliner, rewrite_nodes


def arrange_attention(graph: Graph) -> Graph:
    return rewrite_nodes(graph, _arrange)


def _arrange(node: Compute, outliner: Outliner) -> Compute:
    if node.kind != "attention":
        return node
    found = Attention.of(node.body, node.axes)

    def stored(value: Scalar, *inner: Axis) -> Scalar:
        axes = [axis for axis in (*found.batch, *inner) if axis in axes_in(value)]
        return outliner.store(value, axes)[axes]

    def factor(value: Scalar, inner: tuple[Axis, ...]) -> Scalar:
        is_plain = (
            isinstance(value, Load) and value.tensor.dtype is F32 and not find(Dynamic, value)
        )
        return value if is_plain else stored(value, *found.keys, *inner)

    def mask(term: Term) -> Scalar | None:
        if term is found.dot:
            return rewrite(found.dot, {found.key: factor(found.key, found.dot.axes)}.get)
        if not isinstance(term, Scalar) or find(Reduce, term):
            return None
        moving = (x for x in find(Load, term) if not x.free.isdisjoint(found.rows))
        is_crosswise = any(contiguous_run(x.address, found.rows) != found.rows for x in moving)
        return stored(term, *found.keys, *found.rows) if is_crosswise else term

    score, value = rewrite(found.score, mask), factor(found.value, found.columns)

    def step(term: Term) -> Scalar | None:
        return term.rebuild([score, term.values[1], value]) if isinstance(term, Reduce) else None

    return replace(node, body=rewrite(node.body, step))
