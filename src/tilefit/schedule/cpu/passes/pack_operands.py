"""Lays out the operands of contractions as their inner loop reads them.

The right operand becomes panels. Weights are packed now, and
anything else by a kernel of its own, which also computes any prologue that was fused there.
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
from tilefit.schedule.cpu.passes.pack_bytes import in_groups
from tilefit.schedule.cpu.passes.panels import Panels, PanelWidths, stays_narrow
from tilefit.targets.cpu import CpuTarget
from tilefit.transforms.k_innermost import GOOD_RUN, with_k_innermost
from tilefit.transforms.outline import Outliner, rewrite_nodes


def pack_operands(graph: Graph, target: CpuTarget, widths: PanelWidths) -> Graph:
    def pack(node: Compute, outliner: Outliner) -> Compute:
        found = match_contraction(node) if node.kind == "contraction" else None
        if found is None:
            return node
        found = _facing_the_store(found, node)
        grouped = target.dot and in_groups(found, target.dot, outliner)
        width = widths.choose(grouped or found, points(grouped.total.axes[-1:]) if grouped else 1)
        column = Axis("n", volume(found.columns))
        merge = unravel(column, found.columns)
        if grouped:
            lhs, depth = grouped.lhs, grouped.total.axes
            panels = Panels(found.batch, column, depth, width, outliner)
            rhs = panels.whole(substitute(grouped.rhs, merge), depth[-1:])
        else:
            lhs, rhs = with_k_innermost(found, outliner), substitute(found.rhs, merge)
            depth = outermost_first(found.total.axes, main_address(lhs))
            panels = Panels(found.batch, column, depth, width, outliner)
            if stays_narrow(rhs, column):
                lhs, rhs, depth = _with_blocks_joined(lhs, panels.piece_by_piece(rhs), depth)
            else:
                rhs = panels.whole(rhs)
        term = cast(lhs, found.total.dtype) * cast(rhs, found.total.dtype)
        body = rewrite(node.body, {found.total: reduce(SUM, depth, (term,))}.get)
        return reindex(replace(node, body=body, panel=width), merge, [column])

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
    at = unravel(joined, run)
    return substitute(lhs, at), substitute(rhs, at), (*depth[: -len(run)], joined)


def _facing_the_store(found: Contraction, node: Compute) -> Contraction:
    """Swap the operands if both the result and the left one lie in memory along the rows.

    That is so where the caller fixes their layouts. Packing then beats transposing both.
    """
    along_rows = contiguous_run(node.address, found.rows)
    read = main_load(found.lhs)
    if (
        read is None
        or points(along_rows) < GOOD_RUN
        or points(axes_in(read)) > estimate(read.tensor.size)
    ):
        return found
    if points(contiguous_run(read.address, along_rows)) < GOOD_RUN:
        return found
    return Contraction.of(
        found.total, found.rhs, found.lhs, outermost_first(node.axes, node.address)
    )
