"""The map family: each lane computes one element, with any reductions that it needs.

It covers elementwise ops, copies, gathers and column reductions, and the pools and depthwise
convolutions that do not suit `window`.
With one lane and no unrolling it is the plain plan, which can run any of those or a contraction.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial

from tilefit.ir.address import axes_in, points, stride_along, typical_stride, unravel, volume
from tilefit.ir.cached import cached_property
from tilefit.ir.evaluation import estimate
from tilefit.ir.index import Axis, Index, bounds, ceildiv
from tilefit.ir.kernel import Read
from tilefit.ir.reduction import Reduce
from tilefit.ir.rounding import ceil_div, round_up
from tilefit.ir.scalar import Bound, Checked, Dynamic, Scalar, Within, is_costly, unguarded
from tilefit.ir.term import Term, find, rewrite, substitute, walk
from tilefit.schedule.accumulating import accumulate, start_state
from tilefit.schedule.builder import KernelBuilder, in_bounds
from tilefit.schedule.cpu import window
from tilefit.schedule.cpu.cost import nest_cycles
from tilefit.schedule.cpu.plan import CpuCandidate, CpuPlan
from tilefit.schedule.cpu.vector_loop import Vector, lane_count, vector_loop
from tilefit.schedule.nest import Nest
from tilefit.schedule.plan import PLAIN, Candidate, Parameters
from tilefit.schedule.vectorize import Lanes
from tilefit.targets.cpu import CpuTarget

_TASK_ELEMENTS = 2048
_TRANSPOSE_TILE = 16
_MOST_UNROLLED_TAPS = 25
_NO_AXIS = Axis("none", 1)


@dataclass(frozen=True)
class MapPlan(CpuPlan):
    """A task is `rows` along `second` by `chunk` elements along `vector`."""

    family = "map"

    vector: Axis
    second: Axis
    lanes: int
    unroll: int
    chunk: int
    rows: int
    taps: int  # how many steps of a reduction are unrolled

    @property
    def is_fallback(self) -> bool:
        return self.lanes == 1 and self.taps == 1 and self.vector.extent != 1

    @property
    def _is_unrolled(self) -> bool:
        return self.taps > 1 and bool(self.nest.reductions)

    def parameters(self) -> Parameters:
        return {
            "tile_rows": 1,
            "tile_columns": self.unroll * self.lanes,
            "task_rows": self.rows,
            "task_columns": self.chunk,
            "unrolled": int(self._is_unrolled),
        }

    def describe(self) -> str:
        text = f"map: tiles of 1x{self.unroll * self.lanes}, tasks of {self.rows}x{self.chunk}"
        return f"{text}, unrolled" if self._is_unrolled else text

    def cycles(self) -> Index:
        return nest_cycles(self.nest, self.lanes)

    def emit(self, builder: KernelBuilder) -> None:
        lanes = Lanes(builder, self.lanes)
        outer = [axis for axis in self.nest.axes if axis not in (self.vector, self.second)]
        position, block, chunk = builder.parallel(
            volume(outer),
            ceildiv(self.second.extent, self.rows),
            ceildiv(self.vector.extent, self.chunk),
        )

        for row in builder.block_of("row", self.second.extent, block, self.rows):
            at = unravel(position, outer) | {self.second: row}
            inside, plain = self._interior
            builder.branch(
                in_bounds([(substitute(index, at), extent) for index, extent in inside]),
                partial(self._emit_row, lanes, plain, at, chunk),
                partial(self._emit_row, lanes, self.nest.body, at, chunk),
            )

    def _emit_row(self, lanes: Lanes, body: Scalar, at: dict[Axis, Index], chunk: Index) -> None:
        def step(vectors: Sequence[Vector]) -> None:
            self._elements(lanes, body, [at | {self.vector: x.position} for x in vectors], vectors)

        vector_loop(lanes, self.vector.extent, self.unroll, step, (chunk, self.chunk))

    @cached_property
    def _interior(self) -> tuple[list[Bound], Scalar]:
        """The bounds within which a window meets no padding, and the body without those guards."""
        taps = [axis for total in self.nest.reductions for axis in total.axes]
        conditions: dict[Bound, list[Bound]] = {}
        for guard in find(Within, *self.nest.reductions) if self.taps > 1 else []:
            for index, extent in guard.bounds:
                fixed = substitute(index, dict.fromkeys(taps, 0))
                reach = index - fixed
                is_regular = axes_in(reach).issubset(taps) and not find(Dynamic, index)
                if is_regular and self.vector not in axes_in(index):
                    conditions[index, extent] = [(fixed + end, extent) for end in bounds(reach)]
        return list(itertools.chain(*conditions.values())), unguarded(self.nest.body, conditions)

    def _elements(
        self, lanes: Lanes, body: Scalar, places: list[dict[Axis, Index]], vectors: Sequence[Vector]
    ) -> None:
        known: list[dict[Term, Scalar]] = [{} for _ in vectors]
        for total in find(Reduce, body):
            states = [start_state(lanes, total) for _ in vectors]
            looped, unrolled = self._split_taps(total.axes)
            for outer in lanes.builder.loops(looped):
                for taps in itertools.product(*(range(estimate(a.extent)) for a in unrolled)):
                    step = {**outer, **dict(zip(unrolled, taps, strict=True))}
                    for n, vector in enumerate(vectors):
                        terms = (rewrite(value, known[n].get) for value in total.values)
                        terms = (substitute(term, places[n] | step) for term in terms)
                        values = tuple(lanes.value(term, vector.bounds) for term in terms)
                        accumulate(lanes, total, states[n], values)
            for results, state in zip(known, states, strict=True):
                results[total] = state[total.pick]
        for vector, place, results in zip(vectors, places, known, strict=True):
            value = substitute(rewrite(body, results.get), place)
            lanes.write(substitute(self.nest.store, place), value, vector.bounds)

    def _split_taps(self, axes: Sequence[Axis]) -> tuple[Sequence[Axis], Sequence[Axis]]:
        for first in range(len(axes)):
            count = volume(axes[first:])
            if isinstance(count, int) and 0 < count <= self.taps:
                return axes[:first], axes[first:]
        return axes, ()


def _lane_cost(nest: Nest, axis: Axis, lanes: int) -> float:
    """Cycles for each element if `axis` runs across the lanes."""
    cost = 2.0
    for access in (nest.store, *find(Read, nest.body)):
        repeats = points(axes_in(access) - set(nest.axes))
        cost += repeats * (1 if stride_along(access.address, axis) in (0, 1) else 1.5 * lanes)
    extent = max(estimate(axis.extent), 1)
    return cost * ceil_div(extent, lanes) / extent


def plain_plan(nest: Nest) -> MapPlan:
    vector = nest.axes[-1] if nest.axes else _NO_AXIS
    return MapPlan(nest, vector, _NO_AXIS, 1, 1, 256, 1, 1)


def candidates(nest: Nest, target: CpuTarget) -> Iterator[CpuCandidate]:
    if nest.axes:
        best = _vector_plan(nest, lane_count(nest, target))
        for plan in window.plans(nest, best.vector, best.lanes, target):
            yield Candidate(plan, "windows")
        if nest.reductions:
            yield Candidate(best, "unrolled vectors")
        yield Candidate(replace(best, unroll=1, taps=1) if nest.reductions else best, "vectors")
    yield Candidate(plain_plan(nest), PLAIN)


def variants(nest: Nest, target: CpuTarget) -> Iterator[CpuCandidate]:
    """Other unrolling, and larger and smaller tasks."""
    if not nest.axes:
        return
    best = _vector_plan(nest, lane_count(nest, target))
    for scale, unroll in itertools.product((1, 4, 1 / 4), (1, 2, 4)):
        rows, chunk = best.rows, best.chunk
        if best.second is _NO_AXIS:
            chunk = max(int(chunk * scale), 1)
        else:
            rows = max(int(rows * scale), 1)
        plan = replace(best, unroll=unroll, rows=rows, chunk=round_up(chunk, best.lanes * unroll))
        yield Candidate(plan, "unrolled vectors" if unroll > 1 else "vectors")


def _vector_plan(nest: Nest, lanes: int) -> MapPlan:
    vector = min(reversed(nest.axes), key=lambda axis: _lane_cost(nest, axis, lanes))
    if _only_gathers(nest, vector):
        lanes = 1
    while lanes > 2 and isinstance(vector.extent, int) and vector.extent <= lanes // 2:
        lanes //= 2
    others = [axis for axis in nest.axes if axis is not vector]
    second = others[-1] if others else _NO_AXIS
    terms = max((points(total.axes) for total in nest.reductions), default=1)
    is_looped = any(not isinstance(volume(total.axes), int) for total in nest.reductions)
    unroll, taps = 1, _MOST_UNROLLED_TAPS
    if is_looped or terms > _MOST_UNROLLED_TAPS:
        unroll, taps = 4, _MOST_UNROLLED_TAPS // 3
    step = lanes * unroll
    task = max(_TASK_ELEMENTS // max(terms, 1), 8 * step)
    chunk = task
    # An access that strides along the vectors is walked in tiles, so that its lines are reused.
    for access in (nest.store, *find(Read, nest.body)):
        crossing = [axis for axis in others if stride_along(access.address, axis) == 1]
        if crossing and typical_stride(access.address, vector) > lanes:
            second, chunk = crossing[0], _TRANSPOSE_TILE
    chunk = round_up(chunk, step)
    rows = max(task // max(min(chunk, estimate(vector.extent)), 1), 1)
    return MapPlan(nest, vector, second, lanes, unroll, chunk, rows, taps)


def _only_gathers(nest: Nest, axis: Axis) -> bool:
    """Each lane checks its own index, so vectors would only make the code longer."""
    checks = sum(axis in check.free for check in find(Checked, nest.body, nest.store))
    return not nest.reductions and checks > 4 * sum(map(is_costly, walk(nest.body)))
