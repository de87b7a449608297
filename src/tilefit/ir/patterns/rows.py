"""Matches row reductions, such as a softmax or a normalisation."""

from __future__ import annotations

from dataclasses import replace

from tilefit.ir.address import contiguous_run, points
from tilefit.ir.graph import Compute, Kind
from tilefit.ir.index import Axis
from tilefit.ir.patterns.accesses import main_address
from tilefit.ir.reduction import Reduce
from tilefit.ir.term import find

_SHORTEST_ROW = 8


def row_axes(node: Compute) -> tuple[Axis, ...]:
    """The axes that the node's reductions depend on."""
    reductions = find(Reduce, node.body)
    return tuple(axis for axis in node.axes if any(axis in each.free for each in reductions))


def reduces_along_memory(node: Compute) -> bool:
    """Whether vectors are best laid along the reductions, and not across them."""
    reductions = find(Reduce, node.body)
    if not reductions or any(total.reducer.in_order for total in reductions):
        return False
    address, rows = main_address(reductions[0]), row_axes(node)
    if points(contiguous_run(address, rows)) >= _SHORTEST_ROW:
        return False
    run = contiguous_run(address, reductions[0].axes)
    return points(run) >= _SHORTEST_ROW or (bool(run) and (rows != node.axes or not rows))


def as_row_or_map(node: Compute) -> Compute:
    """It is a row if it reduces along memory, or broadcasts a reduction back over its row."""
    reduces = bool(find(Reduce, node.body))
    is_row = reduces and (reduces_along_memory(node) or row_axes(node) != node.axes)
    kind: Kind = "row" if is_row else "map"
    return node if node.kind == kind else replace(node, kind=kind)
