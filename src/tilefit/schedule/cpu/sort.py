"""The sort family: a task for each row."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

from tilefit.ir.index import Index
from tilefit.schedule.builder import KernelBuilder
from tilefit.schedule.candidates import PLAIN, Candidate
from tilefit.schedule.cpu.plan import CpuCandidate, CpuPlan
from tilefit.schedule.heap import heap_sort
from tilefit.schedule.nest import Nest
from tilefit.schedule.plan import Parameters
from tilefit.targets.cpu import CpuTarget


@dataclass(frozen=True)
class SortPlan(CpuPlan):
    family = "sort"

    def parameters(self) -> Parameters:
        return {}

    def describe(self) -> str:
        return "sort: a heap in each result row"

    def cycles(self) -> Index:
        rows, ranks, positions = (axis.extent for axis in self.nest.axes)
        return rows * (positions * 4 + ranks * 100)

    def emit(self, builder: KernelBuilder) -> None:
        heap_sort(builder, self.nest, *builder.parallel(self.nest.axes[0].extent))


def candidates(nest: Nest, target: CpuTarget) -> Iterator[CpuCandidate]:
    yield Candidate(SortPlan(nest), PLAIN)
