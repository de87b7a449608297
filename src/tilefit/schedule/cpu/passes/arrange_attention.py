"""Lays out what a CPU's attention reads: masks along the queries, and keys that cost little."""

from __future__ import annotations

from dataclasses import replace

from tilefit.ir.address import axes_in, contiguous_run
from tilefit.ir.dtypes import F32
from tilefit.ir.graph import Compute, Graph, Load
from tilefit.ir.index import Axis
from tilefit.ir.patterns.attention import Attention, is_read_along
from tilefit.ir.reduction import Reduce
from tilefit.ir.scalar import Dynamic, Scalar
from tilefit.ir.term import Term, find, rewrite
from tilefit.schedule.cpu.cost import op_cycles
from tilefit.transforms.outline import Outliner, rewrite_nodes

_CHEAP_CYCLES = 4


def arrange_attention(graph: Graph) -> Graph:
    return rewrite_nodes(graph, _arrange)


def _arrange(node: Compute, outliner: Outliner) -> Compute:
    if node.kind != "attention":
        return node
    attention = Attention.of(node.body, node.axes)
    if attention.has_few_queries and attention.is_contiguous:
        return node
    attention = attention.along_masks()

    def stored(value: Scalar, *inner: Axis) -> Scalar:
        axes = [axis for axis in (*attention.batch, *inner) if axis in axes_in(value)]
        return outliner.store(value, axes)[axes]

    def readable(value: Scalar, inner: tuple[Axis, ...]) -> Scalar:
        """A task can convert or scale a block for itself, which saves copying a whole cache."""
        is_plain = isinstance(value, Load) and value.tensor.dtype is F32
        is_cheap = is_read_along(value, inner) and op_cycles(value) <= _CHEAP_CYCLES
        is_kept = (is_plain or is_cheap) and not find(Dynamic, value)
        return value if is_kept else stored(value, *attention.keys, *inner)

    def mask(term: Term) -> Scalar | None:
        if term is attention.dot:
            return rewrite(
                attention.dot, {attention.key: readable(attention.key, attention.dot.axes)}.get
            )
        if not isinstance(term, Scalar) or find(Reduce, term):
            return None
        moving = (x for x in find(Load, term) if not x.free.isdisjoint(attention.rows))
        is_strided = any(
            contiguous_run(x.address, attention.rows) != attention.rows for x in moving
        )
        return stored(term, *attention.keys, *attention.rows) if is_strided else term

    score, value = rewrite(attention.score, mask), readable(attention.value, attention.columns)

    def step(term: Term) -> Scalar | None:
        return term.rebuild([score, term.values[1], value]) if isinstance(term, Reduce) else None

    return replace(node, body=rewrite(node.body, step))
