"""The compaction family: a task writes the positions of one block's true elements."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from tilefit.ir.dtypes import I32, I64
from tilefit.ir.index import Index, ceildiv
from tilefit.ir.kernel import Compress, CountTrue, LanesBelow, Read, Write
from tilefit.ir.scalar import cast, const, index_value, within
from tilefit.ir.serial import Compact
from tilefit.ir.term import substitute
from tilefit.schedule.builder import KernelBuilder, offset
from tilefit.schedule.cpu.plan import CpuCandidate, LanesPlan
from tilefit.schedule.cpu.vector_loop import Vector, vector_loop
from tilefit.schedule.nest import Nest
from tilefit.schedule.plan import PLAIN, Candidate
from tilefit.schedule.vectorize import Lanes
from tilefit.targets.cpu import CpuTarget


@dataclass(frozen=True)
class CompactionPlan(LanesPlan):
    family = "compaction"

    def describe(self) -> str:
        return f"compaction: {self.lanes} lanes"

    def cycles(self) -> Index:
        return self.nest.axes[0].extent * 8 // self.lanes

    def emit(self, builder: KernelBuilder) -> None:
        (result, _, counts), (position,) = self.nest.buffers, self.nest.axes
        lanes, blocks = Lanes(builder, self.lanes), ceildiv(position.extent, Compact.BLOCK)
        (block,) = builder.parallel(blocks)
        count = builder.let("count", const(0, I64))
        for earlier in builder.loop("block", blocks, stop=block):
            builder.assign(count, count + cast(counts.at(earlier), I64))
        numbers = cast(lanes.value(index_value(lanes.lane)), I32)

        def step(vectors: Sequence[Vector]) -> None:
            (vector,) = vectors
            element = substitute(self.nest.body, {position: vector.position})
            mask = builder.let("mask", lanes.value(within(vector.bounds, element, False)))
            first = index_value(vector.position - lanes.lane)
            room = LanesBelow(offset(CountTrue(mask)), self.lanes)
            for _ in builder.when(CountTrue(mask) > 0):
                found = first + cast(Compress(numbers, mask), I64)
                builder.add(Write(Read(result, offset(count), self.lanes, room), found))
                builder.assign(count, count + CountTrue(mask))

        vector_loop(lanes, position.extent, 1, step, (block, Compact.BLOCK))


def candidates(nest: Nest, target: CpuTarget) -> Iterator[CpuCandidate]:
    yield Candidate(CompactionPlan(nest, target.lanes(I32)), "vectors")
    yield Candidate(CompactionPlan(nest, LanesPlan.PLAIN_LANES), PLAIN)
