"""The ordered family, for scans and scatters: the middle of three axes must run in order."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from tilefit.ir.index import Index, ceildiv
from tilefit.ir.term import substitute
from tilefit.schedule.builder import KernelBuilder
from tilefit.schedule.cpu.cost import nest_cycles
from tilefit.schedule.cpu.plan import CpuCandidate, CpuPlan
from tilefit.schedule.cpu.vector_loop import Vector, lane_count, vector_loop
from tilefit.schedule.nest import Nest
from tilefit.schedule.plan import PLAIN, Candidate, Parameters
from tilefit.schedule.vectorize import Lanes
from tilefit.targets.cpu import CpuTarget

_CHUNK = 256


@dataclass(frozen=True)
class OrderedPlan(CpuPlan):
    family = "ordered"

    lanes: int

    @property
    def is_fallback(self) -> bool:
        return self.lanes == 1 and self.nest.axes[-1].extent != 1

    def parameters(self) -> Parameters:
        return {"lanes": self.lanes}

    def describe(self) -> str:
        return f"ordered: {self.lanes} lanes across the order"

    def cycles(self) -> Index:
        return nest_cycles(self.nest, self.lanes)

    def emit(self, builder: KernelBuilder) -> None:
        lanes, (outer, ordered, inner) = Lanes(builder, self.lanes), self.nest.axes
        row, chunk = builder.parallel(outer.extent, ceildiv(inner.extent, _CHUNK))

        def step(vectors: Sequence[Vector]) -> None:
            for vector in vectors:
                at = {outer: row, ordered: position, inner: vector.position}
                store, body = substitute(self.nest.store, at), substitute(self.nest.body, at)
                lanes.write(store, body, vector.bounds)

        for position in builder.loop("step", ordered.extent):  # noqa: B007  (`step` reads it)
            vector_loop(lanes, inner.extent, 1, step, (chunk, _CHUNK))


def candidates(nest: Nest, target: CpuTarget) -> Iterator[CpuCandidate]:
    if nest.axes[-1].extent != 1:
        yield Candidate(OrderedPlan(nest, lane_count(nest, target)), "vectors")
    yield Candidate(OrderedPlan(nest, 1), PLAIN)
