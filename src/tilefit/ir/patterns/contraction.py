"""Tells contractions: sums of products in which each factor is used again."""

from __future__ import annotations

from collections.abc import Sequence, Set
from dataclasses import dataclass

from tilefit.ir.address import axes_in, outermost_first, points
from tilefit.ir.dtypes import BOOL
from tilefit.ir.graph import Compute
from tilefit.ir.index import Axis
from tilefit.ir.patterns.accesses import is_constant, main_load
from tilefit.ir.reduction import SUM, Reduce
from tilefit.ir.scalar import Apply, Scalar, Within, const
from tilefit.ir.term import find

_FEWEST_GROUP_COLUMNS = 4
_GROUPS = ((2,), (4,))
_PANEL_WIDTHS = range(4, 257, 4)


@dataclass(frozen=True)
class Contraction:
    """A sum of `lhs * rhs`. Only `lhs` sees `rows`, only `rhs` sees `columns`, both see `batch`."""

    total: Reduce
    lhs: Scalar
    rhs: Scalar
    batch: tuple[Axis, ...]
    rows: tuple[Axis, ...]
    columns: tuple[Axis, ...]

    @property
    def guarded_lhs(self) -> Within:
        """`lhs` under its guard, which has no bounds if it is not padded."""
        lhs = self.lhs
        return lhs if isinstance(lhs, Within) else Within((), lhs, const(0, lhs.dtype))

    @staticmethod
    def of(total: Reduce, lhs: Scalar, rhs: Scalar, axes: Sequence[Axis]) -> Contraction:
        rows = tuple(axis for axis in axes if axis not in rhs.free)
        columns = tuple(axis for axis in axes if axis in rhs.free and axis not in lhs.free)
        batch = tuple(axis for axis in axes if axis in rhs.free and axis in lhs.free)
        return Contraction(total, lhs, rhs, batch, rows, columns)


def packed_contraction(body: Scalar, axes: Sequence[Axis]) -> Contraction:
    """That of a node whose operands have been packed, and so keep their sides."""
    (total,) = find(Reduce, body)
    assert isinstance(total.values[0], Apply)
    lhs, rhs = total.values[0].operands
    return Contraction.of(total, lhs, rhs, axes)


def is_prepacked(factor: Scalar, other: Scalar, depth: Sequence[Axis]) -> bool:
    """Whether a factor comes packed, as in a kernel's own model: (panel, depth, lane, group).

    A single panel shows only by its groups of bytes, or by being wider than its columns.
    """
    access = main_load(factor)
    if access is None or access.tensor.is_constant:
        return False
    columns, steps = axes_in(access).difference(axes_in(other), depth), frozenset(depth)
    has_groups = access.dtype.size == 1 and access.tensor.shape[-1:] in _GROUPS
    rank = access.tensor.rank - has_groups
    moving = [axes_in(index) for index in access.indices[:rank]]

    def run_before(end: int, own: Set[Axis], foreign: Set[Axis]) -> int:
        """Where the dimensions start that `own` axes move, and no `foreign` ones."""
        while end and moving[end - 1] & own and not moving[end - 1] & foreign:
            end -= 1
        return end

    lanes = run_before(rank, columns, steps)
    rows = run_before(lanes, steps, columns)
    panels = run_before(rows, columns, steps)
    is_ordered = lanes == rank - 1 and rows < lanes and panels >= rows - 1
    if not is_ordered or any(axes & (columns | steps) for axes in moving[:panels]):
        return False
    lane, width = access.indices[lanes], access.tensor.shape[lanes]
    overhangs = isinstance(lane, Axis) and lane.extent != width
    return width in _PANEL_WIDTHS and (panels < rows or has_groups or overhangs)


def match_contraction(node: Compute) -> Contraction | None:
    """The node as a contraction, turned so that its columns suit vector lanes."""
    reductions = find(Reduce, node.body)
    if len(reductions) != 1 or not reductions[0].free.issuperset(node.axes):
        return None
    total, term = reductions[0], reductions[0].values[0]
    if total.reducer is not SUM or total.dtype is BOOL or not isinstance(term, Apply):
        return None
    if term.op != "mul" or not node.axes:
        return None
    if not all(factor.free.issuperset(total.axes) for factor in term.operands):
        return None
    axes = outermost_first(node.axes, node.address)
    lhs, rhs = term.operands
    # Weights go in the lanes, since packing them is free. Failing that, the stored rows do.
    is_free = is_constant(lhs), is_constant(rhs)
    if not any(is_free):
        is_free = is_prepacked(lhs, rhs, total.axes), is_prepacked(rhs, lhs, total.axes)
    swap = is_free[0] if is_free[0] != is_free[1] else axes[-1] not in rhs.free
    found = Contraction.of(total, *((rhs, lhs) if swap else (lhs, rhs)), axes)
    enough_columns = points(found.columns) >= (_FEWEST_GROUP_COLUMNS if found.batch else 2)
    return found if enough_columns and (found.rows or any(is_free)) else None
