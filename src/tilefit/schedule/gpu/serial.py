"""Scans, scatters and sorts with a thread for each independent line."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

from tilefit.ir.address import points
from tilefit.ir.index import Index, ceildiv
from tilefit.ir.term import substitute
from tilefit.schedule.builder import in_bounds
from tilefit.schedule.gpu.cost import MEMORY_LATENCY
from tilefit.schedule.gpu.plan import GpuPlan, Workgroup, most_threads
from tilefit.schedule.heap import heap_sort
from tilefit.schedule.plan import Parameters


@dataclass(frozen=True)
class _LinePlan(GpuPlan):
    @property
    def threads(self) -> int:
        return most_threads(self.target, 64)

    def parameters(self) -> Parameters:
        return {}

    def cycles(self) -> int:
        return points(self.nest.axes[1:2]) * MEMORY_LATENCY

    def own_line(self, group: Workgroup, lines: Index) -> Iterator[Index]:
        """Gives this thread's line, under the condition that it has one."""
        (block,) = group.parallel(ceildiv(lines, self.threads))
        line = block * self.threads + group.thread
        for _ in group.when(in_bounds([(line, lines)])):
            yield line


class OrderedPlan(_LinePlan):
    family = "ordered"

    def describe(self) -> str:
        return "ordered: a thread for each line"

    def emit(self, group: Workgroup) -> None:
        outer, ordered, inner = self.nest.axes
        for line in self.own_line(group, outer.extent * inner.extent):
            for step in group.loop("step", ordered.extent):
                at = {outer: line // inner.extent, ordered: step, inner: line % inner.extent}
                group.lanes().write(substitute(self.nest.store, at), substitute(self.nest.body, at))


class SortPlan(_LinePlan):
    family = "sort"

    def describe(self) -> str:
        return "sort: a thread and a heap for each row"

    def emit(self, group: Workgroup) -> None:
        for row in self.own_line(group, self.nest.axes[0].extent):
            heap_sort(group, self.nest, row)
