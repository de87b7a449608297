"""Maps over sliding windows: depthwise convolutions and pools, with channels across the lanes.

A tile is a run of neighbouring results. It takes their windows a row of taps at a time, so each
pixel and each weight of that row is loaded once. Only the pixels at its ends can be padding.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial

from tilefit.ir.address import axes_in, points, stride_along, unravel, volume
from tilefit.ir.evaluation import estimate
from tilefit.ir.index import Axis, Index, ceildiv, minimum
from tilefit.ir.kernel import Read, Register
from tilefit.ir.reduction import Reduce
from tilefit.ir.rounding import ceil_div, even_part
from tilefit.ir.scalar import Dynamic, Scalar, Within, unguarded
from tilefit.ir.term import find, rewrite, substitute
from tilefit.schedule.accumulating import accumulate, start_state
from tilefit.schedule.builder import KernelBuilder, in_bounds, less
from tilefit.schedule.cpu.cost import nest_cycles
from tilefit.schedule.cpu.plan import CpuPlan
from tilefit.schedule.cpu.vector_loop import Vector, vector_loop
from tilefit.schedule.nest import Nest
from tilefit.schedule.plan import Parameters
from tilefit.schedule.vectorize import Lanes
from tilefit.targets.cpu import CpuTarget

_MOST_TAPS = 11  # in a row, which is unrolled
_TALLEST = 8
_CHUNK = 96  # channels, so that the rows of pixels that windows share stay in the first cache
_TASK_VECTORS = 64
_FEW_PIXELS = 4  # channels for each pixel


@dataclass(frozen=True)
class WindowPlan(CpuPlan):
    """Windows slide along the nest's last axis but one, and lanes run along its last."""

    family = "window"

    lanes: int
    height: int  # results in a tile
    tiles: int  # in a task
    chunk: int  # channels in a task
    steps: tuple[int, int]  # how far the image's address moves with a result, and with a tap

    def parameters(self) -> Parameters:
        return {
            "tile_rows": self.height,
            "task_rows": self.tiles * self.height,
            "task_columns": self.chunk,
        }

    def describe(self) -> str:
        task = f"{self.tiles * self.height}x{self.chunk}"
        return f"map: windows in tiles of {self.height}x{self.lanes}, tasks of {task}"

    def cycles(self) -> Index:
        return nest_cycles(self.nest, self.lanes)

    def emit(self, builder: KernelBuilder) -> None:
        _Emitter(self, builder).task()


class _Emitter:
    def __init__(self, plan: WindowPlan, builder: KernelBuilder) -> None:
        self.plan, self.builder, self.lanes = plan, builder, Lanes(builder, plan.lanes)
        *outer, self.along, self.channel = plan.nest.axes
        (self.total,) = plan.nest.reductions
        blocks = ceildiv(self.along.extent, plan.tiles * plan.height)
        chunks = ceildiv(self.channel.extent, plan.chunk)
        # Split as a contraction would be, so that a thread reads what it has just written.
        if points((*outer, self.along)) * _FEW_PIXELS < estimate(self.channel.extent):
            self.chunk, position, self.block = builder.parallel(chunks, volume(outer), blocks)
        else:
            position, self.block, self.chunk = builder.parallel(volume(outer), blocks, chunks)
        self.at = unravel(position, outer)

    def task(self) -> None:
        height, tiles = self.plan.height, self.plan.tiles
        self.builder.branch(
            less(self.along.extent, height),
            partial(self._tiles, 1, tiles * height),
            partial(self._tiles, height, tiles),
        )

    def _tiles(self, height: int, count: int) -> None:
        """A last tile that would overhang moves back, and computes some results again."""
        extent, chunk = self.along.extent, (self.chunk, self.plan.chunk)
        for tile in self.builder.block_of("tile", ceildiv(extent, height), self.block, count):
            step = partial(self._tile, minimum(tile * height, extent - height), height)
            vector_loop(self.lanes, self.channel.extent, 1, step, chunk)

    def _tile(self, first: Index, height: int, vectors: Sequence[Vector]) -> None:
        lanes, total, (vector,) = self.lanes, self.total, vectors
        *rows, tap = total.axes
        at = self.at | {self.channel: vector.position}
        states = [start_state(lanes, total) for _ in range(height)]
        guards = find(Within, *total.values)
        varying = {self.along, self.channel, tap}
        of_row = [x for guard in guards for x in guard.bounds if varying.isdisjoint(axes_in(x[0]))]

        def add(
            state: Sequence[Register], terms: Sequence[Scalar], place: dict[Axis, Index]
        ) -> None:
            values = tuple(lanes.value(substitute(term, place), vector.bounds) for term in terms)
            accumulate(lanes, total, state, values)

        def inside(row: dict[Axis, Index]) -> None:
            """In the order of the pixels, so that each needs its register only briefly."""
            # The range of `start` shows which pixels are never padding.
            start = Axis("start", self.along.extent - height + 1)
            terms = [unguarded(value, of_row) for value in total.values]
            pairs = itertools.product(range(height), range(estimate(tap.extent)))
            far, near = self.plan.steps
            for n, step in sorted(pairs, key=lambda pair: pair[0] * far + pair[1] * near):
                moved = [substitute(term, {self.along: start + n, tap: step}) for term in terms]
                add(states[n], moved, row | {start: first})

        def outside(row: dict[Axis, Index]) -> None:
            padding = {x: x.fill for x in guards if set(of_row).issubset(x.bounds)}
            terms = [rewrite(value, padding.get) for value in total.values]
            for step in self.builder.loop("tap", tap.extent):
                for n, state in enumerate(states):
                    add(state, terms, row | {self.along: first + n, tap: step})

        for row in self.builder.loops(rows):
            is_inside = in_bounds([(substitute(index, at | row), n) for index, n in of_row])
            self.builder.branch(is_inside, partial(inside, at | row), partial(outside, at | row))
        for n, state in enumerate(states):
            place = at | {self.along: first + n}
            value = substitute(rewrite(self.plan.nest.body, {total: state[total.pick]}.get), place)
            lanes.write(substitute(self.plan.nest.store, place), value, vector.bounds)


def _steps(total: Reduce, along: Axis, channel: Axis) -> tuple[int, int] | None:
    """Those of the image, if the reduction slides a short row of taps over its pixels."""
    tap = total.axes[-1]
    if not isinstance(tap.extent, int) or not 0 < tap.extent <= _MOST_TAPS or find(Dynamic, total):
        return None
    reads = find(Read, total)
    if any(stride_along(read.address, channel) not in (0, 1) for read in reads):
        return None
    for read in (read for read in reads if channel in read.free):
        far, near = stride_along(read.address, along), stride_along(read.address, tap)
        if isinstance(far, int) and isinstance(near, int) and 0 < far < near * tap.extent:
            return far, near
    return None


def plans(nest: Nest, vector: Axis, lanes: int, target: CpuTarget) -> Iterator[WindowPlan]:
    """The best first, if the nest has windows and its lanes are best along its last axis."""
    if len(nest.reductions) != 1 or len(nest.axes) < 2 or vector is not nest.axes[-1]:
        return
    (total,), along = nest.reductions, nest.axes[-2]
    if not (steps := _steps(total, along, vector)):
        return
    spare = target.vector_registers - estimate(total.axes[-1].extent) - 1
    length, channels = max(estimate(along.extent), 1), max(estimate(vector.extent), 1)
    tallest = min(_TALLEST, max(spare // len(total.identities), 1))
    chunk = lanes * even_part(ceil_div(channels, lanes), ceil_div(_CHUNK, lanes))
    for height in dict.fromkeys(even_part(length, n) for n in (tallest, ceil_div(tallest, 2))):
        tiles = ceil_div(_TASK_VECTORS * lanes, height * chunk)
        yield WindowPlan(nest, lanes, height, tiles, chunk, steps)
