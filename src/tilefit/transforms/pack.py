"""Lays out the operands of contractions as their inner loop reads them.

The right operand becomes panels: (batch, panel, depth, column). Weights are packed now, and
anything else by a kernel of its own, which also computes any prologue that was fused there.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace

from tilefit.ir import index as ix
from tilefit.ir.address import (
    axes_in,
    axes_over,
    axis,
    contiguous_run,
    only_axes,
    outermost_first,
    points,
    spread,
    volume,
)
from tilefit.ir.dtypes import DType
from tilefit.ir.graph import Compute, Graph, Load
from tilefit.ir.index import Axis, Index
from tilefit.ir.reduction import SUM, reduce
from tilefit.ir.scalar import Const, Dynamic, Scalar, within
from tilefit.ir.term import find, rewrite, substitute
from tilefit.transforms.axes import respace
from tilefit.transforms.outline import Outliner, rewrite_nodes
from tilefit.transforms.recognize import Contraction, contraction, main_address, main_load

_GOOD_RUN = 16


def pack_operands(graph: Graph, panel_width: Callable[[Contraction], int]) -> Graph:
    def pack(node: Compute, outliner: Outliner) -> Compute:
        found = contraction(node)
        if found is None:
            return node
        found = _facing_the_store(found, node)
        width = panel_width(found)
        lhs = with_depth_innermost(found, outliner)
        depth = outermost_first(found.total.axes, main_address(lhs))
        column = Axis("n", volume(found.columns))
        merge = spread(column, found.columns)
        rhs = _panels(substitute(found.rhs, merge), found.batch, column, depth, width, outliner)
        body = rewrite(node.body, {found.total: reduce(SUM, depth, (lhs * rhs,))}.get)
        return respace(replace(node, body=body, panel=width), merge, [column])

    return rewrite_nodes(graph, pack)


def _facing_the_store(found: Contraction, node: Compute) -> Contraction:
    """Swap the operands if both the result and the left one lie in memory along the rows.

    That is so where the caller fixes their layouts. Packing then beats transposing both.
    """
    along_rows = contiguous_run(node.address, found.rows)
    read = main_load(found.lhs)
    if (
        read is None
        or points(along_rows) < _GOOD_RUN
        or points(axes_in(read)) > ix.estimate(read.tensor.size)
    ):
        return found
    if points(contiguous_run(read.address, along_rows)) < _GOOD_RUN:
        return found
    return Contraction.of(
        found.total, found.rhs, found.lhs, outermost_first(node.axes, node.address)
    )


def _panels(
    rhs: Scalar,
    batch: tuple[Axis, ...],
    column: Axis,
    depth: tuple[Axis, ...],
    width: int,
    outliner: Outliner,
) -> Scalar:
    panel, lane = axis("panel", ix.ceildiv(column.extent, width)), Axis("lane", width)
    position = panel * width + lane
    padded = within([(position, column.extent)], substitute(rhs, {column: position}), 0)
    which = [column // width] if isinstance(panel, Axis) else []
    packed = outliner.store(padded, only_axes((*batch, panel, *depth, lane)))
    return packed[*batch, *which, *depth, column % width]


def with_depth_innermost(
    found: Contraction, outliner: Outliner, dtype: DType | None = None
) -> Scalar:
    """The left operand, copied if that gives the inner loop a longer run of memory to walk."""
    lhs, depth = found.lhs, set(found.total.axes)
    guard = found.guarded_lhs
    access, fill = guard.value, guard.fill
    if not isinstance(access, Load) or not isinstance(fill, Const) or find(Dynamic, lhs):
        return lhs
    unguarded = [a for a in found.total.axes if not any(a in axes_in(i) for i, _ in guard.bounds)]
    if points(contiguous_run(access.address, unguarded)) >= min(_GOOD_RUN, points(depth)):
        return lhs

    def innerness(dimension: int) -> int:
        moving = axes_in(access.indices[dimension])
        if moving.isdisjoint(depth):
            return 0
        return 2 if moving.isdisjoint(found.rows) and moving & depth <= set(unguarded) else 1

    source = access.tensor
    dimensions = [d for d in range(source.rank) if source.shape[d] != 1 or innerness(d)]
    order = sorted(dimensions, key=innerness)
    # With few channels, padding that is really there lets a window's taps join their run.
    sides = list(zip(access.indices, source.shape, strict=True))
    channels = [a for d in order if innerness(d) == 2 for a in axes_in(access.indices[d])]
    pads = points(channels) < _GOOD_RUN and set(sides).issuperset(guard.bounds)
    padded = [d for d in order if pads and sides[d] in guard.bounds]
    if order == dimensions and not padded:
        return lhs
    starts: list[Index] = [0] * source.rank
    shape = list(source.shape)
    for dimension in padded:
        starts[dimension], last = ix.bounds(access.indices[dimension])
        shape[dimension] = ix.maximum(last + 1 - starts[dimension], 0)
    axes = axes_over("p", shape)
    at = [index + start for index, start in zip(axes, starts, strict=True)]
    value = within([(at[d], source.shape[d]) for d in padded], source[at], fill)
    order = [d for d in order if isinstance(axes[d], Axis)]
    copy = outliner.store(value, only_axes(axes[d] for d in order), dtype=dtype)
    others = [bound for bound in guard.bounds if bound not in [sides[d] for d in padded]]
    return within(others, copy[[access.indices[d] - starts[d] for d in order]], fill)
