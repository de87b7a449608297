"""Sums whose weights are stored scaled up, because some of them are subnormal.

The graph has `x * (w * UNSCALE)`, which is exact but as slow as before. A kernel sums `x * w`, and
scales the sum down. That is as exact. If it overflows, the kernel adds up the graph's terms.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from tilefit.ir.cached import cached_property
from tilefit.ir.dtypes import F32, DType
from tilefit.ir.index import Axis, Index
from tilefit.ir.kernel import Read
from tilefit.ir.patterns.contraction import product_operands
from tilefit.ir.reduction import Reduce
from tilefit.ir.scalar import Apply, Const, Scalar, select
from tilefit.ir.term import Term, rewrite, with_fields
from tilefit.schedule.nest import Nest

UNSCALE = 2.0**-48  # so that products with small inputs are normal too
NEGLIGIBLE = 2.0**-100  # an activation makes a value smaller, so this is well above the subnormals


@with_fields
class ScaledSum(Scalar):
    """The sum of `term` over `axes`, which is `scaled * UNSCALE` wherever that is finite."""

    scaled: Scalar
    axes: tuple[Axis, ...]
    term: Scalar
    may_flush: bool  # whether a negligible sum may count as zero

    @property
    def dtype(self) -> DType:
        return F32

    @property
    def children(self) -> Sequence[Scalar]:
        return self.scaled, self.term

    @property
    def extents(self) -> Sequence[Index]:
        return [axis.extent for axis in self.axes]

    def rebuild(self, children: Sequence[Any]) -> Scalar:
        scaled, term = children
        return ScaledSum(scaled, self.axes, term, self.may_flush)

    @cached_property
    def free(self) -> frozenset[Term]:
        return self.scaled.free | {x for x in self.term.free if x.free.isdisjoint(self.axes)}


def flushed(value: Scalar, least: float = NEGLIGIBLE) -> Scalar:
    return select(abs(value) < least, 0, value)


def hoist_scale(nest: Nest) -> Nest:
    """The nest with the scale of its weights taken out of its sum, if it has one."""
    if nest.family not in ("map", "contraction") or len(nest.reductions) != 1:
        return nest
    (total,) = nest.reductions
    match product_operands(total):
        case (x, Apply("mul", (Read() as weight, Const(scale, dtype)))) if (
            scale == UNSCALE and dtype is F32
        ):
            scaled = Reduce(total.reducer, total.axes, (x * weight,), 0)
            new = {
                old: ScaledSum(scaled, total.axes, total.values[0], old is not total)
                for old in (total, flushed(total))
            }
            return replace(nest, body=rewrite(nest.body, new.get))
    return nest
