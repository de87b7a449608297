"""The row family: reductions along a row, then whatever follows them on that row.

It covers softmax, every normalisation, and dot products. A task is one row.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial

from tilefit.ir.address import axes_in, points, unravel, volume
from tilefit.ir.index import Axis, Index
from tilefit.ir.reduction import Reduce
from tilefit.ir.scalar import Apply, Scalar, is_costly, within
from tilefit.ir.term import Term, rewrite, substitute, walk
from tilefit.schedule.accumulating import accumulate, across_lanes, start_state
from tilefit.schedule.builder import KernelBuilder
from tilefit.schedule.cpu.cost import nest_cycles
from tilefit.schedule.cpu.plan import CpuCandidate, CpuPlan
from tilefit.schedule.cpu.vector_loop import Vector, lane_count, vector_loop
from tilefit.schedule.nest import ExtraStore, Nest
from tilefit.schedule.plan import PLAIN, Candidate, Parameters
from tilefit.schedule.vectorize import Lanes
from tilefit.targets.cpu import CpuTarget


@dataclass(frozen=True)
class RowPlan(CpuPlan):
    family = "row"

    lanes: int
    unroll: int

    @property
    def is_fallback(self) -> bool:
        return self.lanes == 1

    def parameters(self) -> Parameters:
        return {"unroll": self.unroll, "lanes": self.lanes}

    def describe(self) -> str:
        return f"row: {len(self.nest.reductions)} reductions, {self.unroll}x{self.lanes} lanes"

    def cycles(self) -> Index:
        return nest_cycles(self.nest, self.lanes) + volume(self.nest.row_axes) * 40

    def emit(self, builder: KernelBuilder) -> None:
        lanes = Lanes(builder, self.lanes)
        (row,) = builder.parallel(volume(self.nest.row_axes))
        at = unravel(row, self.nest.row_axes)
        known: dict[Term, Scalar] = {}
        cached = self._cached()
        for total in self.nest.reductions:
            known[total] = self._reduce(lanes, total, at, known, cached.get(total))
        for total, value in cached.items():
            known[substitute(value, self._onto_row(total))] = self.nest.store
        for store, value in self.nest.statistics:
            Lanes(builder, 1).write(
                substitute(store, at), substitute(rewrite(value, known.get), at)
            )
        if not (rest := self.nest.along_row):
            return
        store, body = rest.store, substitute(rewrite(rest.body, known.get), at)
        *outer, last = self.nest.axes_in_row
        for place in builder.loops(outer):

            def step(vectors: Sequence[Vector], place: dict[Axis, Index] = place) -> None:
                for vector in vectors:
                    point = {**at, **place, last: vector.position}
                    lanes.write(substitute(store, point), substitute(body, point), vector.bounds)

            vector_loop(lanes, last.extent, 1, step)

    def _onto_row(self, total: Reduce) -> dict[Axis, Axis]:
        return dict(zip(total.axes, self.nest.axes_in_row, strict=True))

    def _cached(self) -> dict[Reduce, Scalar]:
        """A costly value that a reduction and the result both need, as a softmax needs `exp`.

        The reduction caches it in the result's memory.
        """

        def unconditional(value: Scalar) -> list[Term]:
            return list(walk(value, prune=lambda term: not isinstance(term, Apply | ExtraStore)))

        final = set(unconditional(self.nest.body))
        for total in self.nest.reductions:
            if [a.extent for a in total.axes] == [a.extent for a in self.nest.axes_in_row]:
                for term in reversed(unconditional(total.values[0])):
                    if (
                        isinstance(term, Scalar)
                        and is_costly(term)
                        and term.dtype is self.nest.store.dtype
                        and axes_in(term).issuperset(total.axes)
                        and substitute(term, self._onto_row(total)) in final
                    ):
                        return {total: term}
        return {}

    def _reduce(
        self,
        lanes: Lanes,
        total: Reduce,
        at: dict[Axis, Index],
        known: dict[Term, Scalar],
        cache: Scalar | None,
    ) -> Scalar:
        *outer, last = total.axes
        unroll = 1 if any(map(is_costly, walk(*total.values))) else self.unroll
        unroll = min(unroll, max(points([last]) // lanes.count, 1))
        states = [start_state(lanes, total) for _ in range(unroll)]

        def step(vectors: Sequence[Vector]) -> None:
            for vector, state in zip(vectors, states, strict=False):
                point, ready = {**at, **place, last: vector.position}, dict(known)
                if cache is not None:
                    value = substitute(rewrite(cache, known.get), point)
                    ready[cache] = lanes.builder.let("kept", lanes.value(value, vector.bounds))
                    cache_place = substitute(
                        self.nest.store, {v: k for k, v in self._onto_row(total).items()}
                    )
                    lanes.write(substitute(cache_place, point), ready[cache], vector.bounds)
                terms = (substitute(rewrite(value, ready.get), point) for value in total.values)
                masked = map(partial(within, vector.bounds), terms, total.identities)
                accumulate(lanes, total, state, tuple(map(lanes.value, masked)))

        for place in lanes.builder.loops(outer):  # noqa: B007  (`step` reads it)
            vector_loop(lanes, last.extent, unroll, step)
        for other in states[1:]:
            accumulate(lanes, total, states[0], tuple(other))
        return across_lanes(lanes.builder, total, states[0])[total.pick]


def candidates(nest: Nest, target: CpuTarget) -> Iterator[CpuCandidate]:
    lanes = lane_count(nest, target)
    yield Candidate(RowPlan(nest, lanes, 4), "unrolled vectors")
    yield Candidate(RowPlan(nest, lanes, 1), "vectors")
    yield Candidate(RowPlan(nest, 1, 1), PLAIN)


def variants(nest: Nest, target: CpuTarget) -> Iterator[CpuCandidate]:
    for unroll in (2, 8):
        yield Candidate(RowPlan(nest, lane_count(nest, target), unroll), "unrolled vectors")
