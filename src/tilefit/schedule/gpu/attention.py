"""What the attention schedules share. They walk the keys with an online softmax."""

from __future__ import annotations

import math
from dataclasses import dataclass

from tilefit.ir.address import unravel, volume
from tilefit.ir.index import Axis, Index, ceildiv, minimum
from tilefit.ir.patterns.attention import Attention
from tilefit.ir.rounding import ceil_div
from tilefit.ir.scalar import Scalar, apply, within
from tilefit.ir.term import substitute
from tilefit.schedule.gpu.plan import (
    GpuPlan,
    Workgroup,
)
from tilefit.schedule.gpu.vectors import ThreadLanes
from tilefit.schedule.math.elementary import power_of_two
from tilefit.schedule.softmax import OnlineSoftmax, halvings, with_state


def _exp(x: Scalar, halved: Scalar | None) -> Scalar:
    """The chip's own, with no care for exact results."""
    value = apply("exp2", x * math.log2(math.e))
    return value if halved is None else value * power_of_two(-halved)


@dataclass(frozen=True)
class AttentionPlan(GpuPlan):
    family = "attention"

    attention: Attention

    @property
    def halved(self) -> Scalar | None:
        """How many times the weights are halved, so that their sums cannot overflow."""
        return halvings(self.attention)

    def softmax(self, group: Workgroup) -> OnlineSoftmax:
        return OnlineSoftmax(group, _exp, self.halved)

    def score(self, dot: Scalar, at: dict[Axis, Index], row: Index, key: Index) -> Scalar:
        """Minus infinity beyond the last key. Rows beyond the last repeat it."""
        attention = self.attention
        place = at | unravel(minimum(row, volume(attention.rows) - 1), attention.rows)
        value = substitute(attention.score_from(dot), place | unravel(key, attention.keys))
        return within([(key, volume(attention.keys))], value, -math.inf)

    def write_result(
        self,
        lanes: ThreadLanes,
        at: dict[Axis, Index],
        row: Index,
        column: Index,
        state: tuple[Scalar, Scalar, Scalar],
    ) -> None:
        attention = self.attention
        place = at | unravel(row, attention.rows) | unravel(column, attention.columns)
        bounds = (row, volume(attention.rows)), (column, volume(attention.columns))
        body = substitute(with_state(self.nest.body, state, self.halved), place)
        lanes.write(substitute(self.nest.store, place), body, bounds)

    def begin(
        self, group: Workgroup, rows: int, columns: int
    ) -> tuple[dict[Axis, Index], Index, Index]:
        """The batch, first row and first column of a workgroup that has so many."""
        attention = self.attention
        counts = ceildiv(volume(attention.rows), rows), ceildiv(volume(attention.columns), columns)
        batch, down, across = group.parallel(volume(attention.batch), *counts)
        return unravel(batch, attention.batch), down * rows, across * columns

    def groups(self, rows: int, columns: int) -> int:
        batch, queries, _, _, values = self.attention.sizes
        return batch * ceil_div(queries, rows) * ceil_div(values, columns)
