"""Matches contractions: sums of products that reuse their operands, as a matmul does."""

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
_GROUP_SHAPES = ((2,), (4,))
_PANEL_WIDTHS = range(4, 257, 4)


@dataclass(frozen=True)
class Contraction:
    """`total` is the sum of `lhs * rhs` over the K axes.

    Only `lhs` depends on `rows` (M), and only `rhs` on `columns` (N). Both depend on `batch`.
    """

    total: Reduce
    lhs: Scalar
    rhs: Scalar
    batch: tuple[Axis, ...]
    rows: tuple[Axis, ...]
    columns: tuple[Axis, ...]

    @property
    def k_axes(self) -> tuple[Axis, ...]:
        return self.total.axes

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


def product_operands(total: Reduce) -> tuple[Scalar, ...] | None:
    """`a` and `b`, if the reduction is a sum of `a * b`."""
    match total.values[0]:
        case Apply("mul", operands) if total.reducer is SUM:
            return operands
    return None


def packed_contraction(body: Scalar, axes: Sequence[Axis]) -> Contraction:
    """The contraction in a node that has been packed, so its operands must not be swapped."""
    total = find(Reduce, body)[0]  # in a block contraction, the sum within a block
    assert isinstance(total.values[0], Apply)
    lhs, rhs = total.values[0].operands
    return Contraction.of(total, lhs, rhs, axes)


def is_prepacked(operand: Scalar, other: Scalar, k_axes: Sequence[Axis]) -> bool:
    """Whether an input is laid out as (panel, K, lane, group) already, as in a kernel's model.

    If it is a single panel, only its groups of bytes or its padded columns show that.
    """
    access = main_load(operand)
    if access is None or access.tensor.is_constant:
        return False
    columns, k = axes_in(access).difference(axes_in(other), k_axes), frozenset(k_axes)
    has_groups = access.dtype.size == 1 and access.tensor.shape[-1:] in _GROUP_SHAPES
    rank = access.tensor.rank - 1 if has_groups else access.tensor.rank
    moving = [axes_in(index) for index in access.indices[:rank]]

    def run_before(end: int, own: Set[Axis], foreign: Set[Axis]) -> int:
        """The first of the dimensions before `end` that depend on `own` axes and no `foreign`."""
        while end and moving[end - 1] & own and not moving[end - 1] & foreign:
            end -= 1
        return end

    lane_start = run_before(rank, columns, k)
    k_start = run_before(lane_start, k, columns)
    panel_start = run_before(k_start, columns, k)
    is_ordered = lane_start == rank - 1 and k_start < lane_start and panel_start >= k_start - 1
    if not is_ordered or any(axes & (columns | k) for axes in moving[:panel_start]):
        return False
    lane, width = access.indices[lane_start], access.tensor.shape[lane_start]
    is_padded = isinstance(lane, Axis) and lane.extent != width
    return width in _PANEL_WIDTHS and (panel_start < k_start or has_groups or is_padded)


def match_contraction(node: Compute) -> Contraction | None:
    """The node as a contraction, with the operand that best suits vector lanes on the right."""
    reductions = find(Reduce, node.body)
    if len(reductions) != 1 or not node.axes:
        return None
    (total,) = reductions
    operands = product_operands(total)
    if operands is None or total.dtype is BOOL or not total.free.issuperset(node.axes):
        return None
    if not all(operand.free.issuperset(total.axes) for operand in operands):
        return None
    axes = outermost_first(node.axes, node.address)
    lhs, rhs = operands
    # The right operand is packed, which costs nothing for weights or for a prepacked input.
    lhs_is_free, rhs_is_free = is_constant(lhs), is_constant(rhs)
    if not (lhs_is_free or rhs_is_free):
        lhs_is_free = is_prepacked(lhs, rhs, total.axes)
        rhs_is_free = is_prepacked(rhs, lhs, total.axes)
    # If that does not decide, the lanes run along the result's innermost axis.
    swap = lhs_is_free if lhs_is_free != rhs_is_free else axes[-1] not in rhs.free
    if swap:
        lhs, rhs = rhs, lhs
    contraction = Contraction.of(total, lhs, rhs, axes)
    if points(contraction.columns) < (_FEWEST_GROUP_COLUMNS if contraction.batch else 2):
        return None
    return contraction if contraction.rows or lhs_is_free or rhs_is_free else None
