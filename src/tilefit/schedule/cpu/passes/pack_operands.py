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
    unravel,
    volume,
)
from tilefit.ir.evaluation import estimate
from tilefit.ir.graph import Compute, Graph, Load
from tilefit.ir.index import Axis
from tilefit.ir.patterns.accesses import main_address, main_load
from tilefit.ir.patterns.contraction import Contraction, match_contraction
from tilefit.ir.reduction import SUM, reduce
from tilefit.ir.reindex import reindex
from tilefit.ir.scalar import Scalar, cast
from tilefit.ir.term import find, rewrite, substitute
from tilefit.schedule.cpu.passes.pack_bytes import group_bytes
from tilefit.schedule.cpu.passes.panels import Panels, PanelWidths, stays_narrow
from tilefit.targets.cpu import CpuTarget
from tilefit.transforms.k_innermost import GOOD_RUN, with_k_innermost
from tilefit.transforms.outline import Outliner, rewrite_nodes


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
            else:
                rhs = panels.pack(rhs)
        term = cast(lhs, contraction.total.dtype) * cast(rhs, contraction.total.dtype)
        body = rewrite(node.body, {contraction.total: reduce(SUM, k_axes, (term,))}.get)
        return reindex(replace(node, body=body, panel=width), merge, [column])

    return rewrite_nodes(graph, pack)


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
