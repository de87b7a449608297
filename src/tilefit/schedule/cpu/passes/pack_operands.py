"""Packs the operands of contractions in the order in which the inner loop reads them.

The right operand becomes panels. Weights are packed at compile time. Anything else is packed by a
kernel of its own, which also computes any prologue that was fused into the operand.
"""

from __future__ import annotations

from dataclasses import replace

from tilefit.ir.address import (
    axes_in,
    contiguous_run,
    outermost_first,
    points,
    stride_along,
    unravel,
    volume,
)
from tilefit.ir.dtypes import F32
from tilefit.ir.evaluation import estimate
from tilefit.ir.graph import Compute, Graph, Load
from tilefit.ir.index import Axis
from tilefit.ir.patterns.accesses import is_constant, main_address, main_load
from tilefit.ir.patterns.contraction import Contraction, match_contraction
from tilefit.ir.patterns.conv3x3 import match_conv3x3
from tilefit.ir.reduction import SUM, reduce
from tilefit.ir.reindex import reindex
from tilefit.ir.rounding import round_up
from tilefit.ir.scalar import Const, Dynamic, Scalar, cast
from tilefit.ir.term import find, rewrite, substitute
from tilefit.schedule.cpu.passes.pack_bytes import group_bytes
from tilefit.schedule.cpu.passes.panels import Panels, PanelWidths, stays_narrow
from tilefit.targets.cpu import CpuTarget
from tilefit.transforms.k_innermost import GOOD_RUN, with_k_innermost
from tilefit.transforms.outline import Outliner, rewrite_nodes

_WIDE = 8  # lanes
_FEWEST_PAIRED_K = 24  # to pay for adding the pairs up
_FEWEST_PAIRED_ROWS = 256


def pack_operands(graph: Graph, target: CpuTarget, widths: PanelWidths) -> Graph:
    def pack(node: Compute, outliner: Outliner) -> Compute:
        contraction = match_contraction(node) if node.kind == "contraction" else None
        if contraction is None:
            return node
        contraction = _swap_if_transposed(contraction, node)
        grouped = target.dot and group_bytes(contraction, target.dot, outliner)
        group = points(grouped.k_axes[-1:]) if grouped else 1
        width = widths.choose(grouped or contraction, group)
        column = Axis("n", volume(contraction.columns))
        merge = unravel(column, contraction.columns)
        if grouped:
            lhs, k_axes = grouped.lhs, grouped.k_axes
            panels = Panels(contraction.batch, column, k_axes, width, outliner)
            rhs = panels.pack(substitute(grouped.rhs, merge), k_axes[-1:])
        else:
            lhs, rhs = with_k_innermost(contraction, outliner), substitute(contraction.rhs, merge)
            k_axes = outermost_first(contraction.k_axes, main_address(lhs))
            panels = Panels(contraction.batch, column, k_axes, width, outliner)
            if stays_narrow(rhs, column):
                lhs, rhs, k_axes = _merge_k_axes(lhs, panels.pack_narrow(rhs), k_axes)
            elif _suits_pairs(node, contraction, lhs, k_axes[-1], target):
                width = round_up(points([column]), target.lanes(F32) // 2)
                pair, member = Axis("pair", k_axes[-1].extent // 2), Axis("member", 2)
                lhs, rhs = (substitute(x, {k_axes[-1]: 2 * pair + member}) for x in (lhs, rhs))
                k_axes = (*k_axes[:-1], pair, member)
                rhs = replace(panels, k_axes=k_axes, width=width).pack(rhs, [member])
            else:
                rhs = panels.pack(rhs)
        term = cast(lhs, contraction.total.dtype) * cast(rhs, contraction.total.dtype)
        body = rewrite(node.body, {contraction.total: reduce(SUM, k_axes, (term,))}.get)
        return reindex(replace(node, body=body, panel=width), merge, [column])

    return rewrite_nodes(graph, pack)


def _suits_pairs(
    node: Compute, contraction: Contraction, lhs: Scalar, inner: Axis, target: CpuTarget
) -> bool:
    """Whether to take K in pairs. With few columns, that saves broadcasts and idle lanes."""
    lanes, columns = target.lanes(F32), volume(contraction.columns)
    if not isinstance(columns, int) or not isinstance(inner.extent, int) or lanes < _WIDE:
        return False
    guard = replace(contraction, lhs=lhs).guarded_lhs
    read = guard.value
    if not isinstance(read, Load) or read.tensor.dtype is not F32 or find(Dynamic, guard):
        return False
    is_walked = stride_along(read.address, inner) == 1 and isinstance(guard.fill, Const)
    return (
        is_walked
        and not any(inner in axes_in(index) for index, _ in guard.bounds)
        and 2 * columns <= 3 * lanes
        and inner.extent % 2 == 0
        and inner.extent >= _FEWEST_PAIRED_K
        and points(contraction.rows) >= _FEWEST_PAIRED_ROWS
        and is_constant(contraction.rhs)
        and not (node.allows_winograd and match_conv3x3(contraction))
    )


def _merge_k_axes(
    lhs: Scalar, rhs: Scalar, k_axes: tuple[Axis, ...]
) -> tuple[Scalar, Scalar, tuple[Axis, ...]]:
    """Merges the K axes of quantisation blocks and bit fields, for a longer inner loop."""
    run = contiguous_run(main_address(lhs), k_axes)
    seen = {len(access.free.intersection(run)) for access in find(Load, rhs)}
    if seen <= {0, len(run)} or k_axes[-len(run) :] != run:
        return lhs, rhs, k_axes
    joined = Axis(run[-1].name, volume(run))
    at = unravel(joined, run)
    return substitute(lhs, at), substitute(rhs, at), (*k_axes[: -len(run)], joined)


def _swap_if_transposed(contraction: Contraction, node: Compute) -> Contraction:
    """Swaps the operands if the result and the left operand are both contiguous along the rows.

    That happens where the caller fixes their layouts. Packing then beats transposing both.
    """
    along_rows = contiguous_run(node.address, contraction.rows)
    read = main_load(contraction.lhs)
    if (
        read is None
        or points(along_rows) < GOOD_RUN
        or points(axes_in(read)) > estimate(read.tensor.size)
    ):
        return contraction
    if points(contiguous_run(read.address, along_rows)) < GOOD_RUN:
        return contraction
    return Contraction.of(
        contraction.total,
        contraction.rhs,
        contraction.lhs,
        outermost_first(node.axes, node.address),
    )
