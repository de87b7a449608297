"""What the attention schedules share. They walk the keys with a running softmax."""

from __future__ import annotations

import math
from dataclasses import dataclass

from tilefit.ir.address import spread, volume
from tilefit.ir.index import Axis, Index, ceildiv, minimum
from tilefit.ir.kernel import Register
from tilefit.ir.patterns.attention import Attention
from tilefit.ir.reduction import softmax_shift
from tilefit.ir.rounding import ceil_div
from tilefit.ir.scalar import Scalar, apply, within
from tilefit.ir.term import rewrite, substitute
from tilefit.schedule.elementary import power_of_two
from tilefit.schedule.gpu.plan import (
    GpuPlan,
    Workgroup,
)
from tilefit.schedule.gpu.vectors import ThreadLanes
from tilefit.schedule.softmax import halvings, with_state


def _exp(x: Scalar) -> Scalar:
    """The chip's own, with no care for exact results."""
    return apply("exp2", x * math.log2(math.e))


@dataclass(frozen=True)
class AttentionPlan(GpuPlan):
    family = "attention"

    found: Attention

    @property
    def halved(self) -> Scalar | None:
        """How often the weights are."""
        return halvings(self.found)

    def weight(self, shifted: Scalar) -> Scalar:
        weight = _exp(shifted)
        return weight if self.halved is None else weight * power_of_two(-self.halved)

    def score(self, dot: Scalar, at: dict[Axis, Index], row: Index, key: Index) -> Scalar:
        """Minus infinity beyond the last key. Rows beyond the last repeat it."""
        found = self.found
        place = at | spread(minimum(row, volume(found.rows) - 1), found.rows)
        value = rewrite(found.score, {found.dot: dot}.get)
        value = substitute(value, place | spread(key, found.keys))
        return within([(key, volume(found.keys))], value, -math.inf)

    def write_result(
        self,
        lanes: ThreadLanes,
        at: dict[Axis, Index],
        row: Index,
        column: Index,
        state: tuple[Scalar, Scalar, Scalar],
    ) -> None:
        found = self.found
        place = at | spread(row, found.rows) | spread(column, found.columns)
        bounds = (row, volume(found.rows)), (column, volume(found.columns))
        body = substitute(with_state(self.nest.body, state, self.halved), place)
        lanes.write(substitute(self.nest.store, place), body, bounds)

    def begin(
        self, group: Workgroup, rows: int, columns: int
    ) -> tuple[dict[Axis, Index], Index, Index]:
        """The batch, first row and first column of a workgroup that has so many."""
        found = self.found
        counts = ceildiv(volume(found.rows), rows), ceildiv(volume(found.columns), columns)
        batch, down, across = group.parallel(volume(found.batch), *counts)
        return spread(batch, found.batch), down * rows, across * columns

    def groups(self, rows: int, columns: int) -> int:
        batch, queries, _, _, values = self.found.sizes
        return batch * ceil_div(queries, rows) * ceil_div(values, columns)


def rebase(group: Workgroup, largest: Register, new: Scalar) -> tuple[Scalar, Scalar]:
    """Raises the running maximum. Gives the new shift, and the factor for what is summed so far."""
    new = group.let("largest", apply("max", largest, new))
    shift = group.let("shift", softmax_shift(new))
    factor = group.let("factor", _exp(largest - shift))
    group.assign(largest, new)
    return shift, factor
