"""Lays out the operands of contractions as their inner loop reads them.

The right operand becomes panels. Weights are packed now, and
anything else by a kernel of its own, which also computes any prologue that was fused there.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace

from tilefit.ir import index as ix
from tilefit.ir.address import (
    axes_in,
    axes_over,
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
from tilefit.ir.scalar import Const, Dynamic, Scalar, cast, within
from tilefit.ir.term import find, rewrite, substitute
from tilefit.transforms.axes import respace
from tilefit.transforms.outline import Outliner, rewrite_nodes
from tilefit.transforms.pack_bytes import in_groups
from tilefit.transforms.panels import Panels, stays_narrow
from tilefit.transforms.recognize import Contraction, contraction, main_address, main_load

_GOOD_RUN = 16


def pack_operands(
    graph: Graph, panel_width: Callable[[Contraction, int], int], dot: tuple[DType, DType] | None
) -> Graph:
    """`panel_width` is also told how many elements of the depth one instruction takes."""

    def pack(node: Compute, outliner: Outliner) -> Compute:
        found = contraction(node)
        if found is None:
            return node
        found = _facing_the_store(found, node)
        grouped = dot and in_groups(found, dot, outliner)
        width = panel_width(grouped or found, points(grouped.total.axes[-1:]) if grouped else 1)
        column = Axis("n", volume(found.columns))
        merge = spread(column, found.columns)
        if grouped:
            lhs, depth = grouped.lhs, grouped.total.axes
            panels = Panels(found.batch, column, depth, width, outliner)
            rhs = panels.whole(substitute(grouped.rhs, merge), depth[-1:])
        else:
            lhs, rhs = with_depth_innermost(found, outliner), substitute(found.rhs, merge)
            depth = outermost_first(found.total.axes, main_address(lhs))
            panels = Panels(found.batch, column, depth, width, outliner)
            if stays_narrow(rhs, column):
                lhs, rhs, depth = _with_blocks_joined(lhs, panels.piece_by_piece(rhs), depth)
            else:
                rhs = panels.whole(rhs)
        term = cast(lhs, found.total.dtype) * cast(rhs, found.total.dtype)
        body = rewrite(node.body, {found.total: reduce(SUM, depth, (term,))}.get)
        return respace(replace(node, body=body, panel=width), merge, [column])

    return rewrite_nodes(graph, pack)


def _with_blocks_joined(
    lhs: Scalar, rhs: Scalar, depth: tuple[Axis, ...]
) -> tuple[Scalar, Scalar, tuple[Axis, ...]]:
    """Blocks that share a scale, and fields that share a byte, would cut the inner loop short."""
    run = contiguous_run(main_address(lhs), depth)
    seen = {len(access.free.intersection(run)) for access in find(Load, rhs)}
    if seen <= {0, len(run)} or depth[-len(run) :] != run:
        return lhs, rhs, depth
    joined = Axis(run[-1].name, volume(run))
    at = spread(joined, run)
    return substitute(lhs, at), substitute(rhs, at), (*depth[: -len(run)], joined)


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
