"""Brings the factors of a product into shared memory, a tile at a time, ahead of their use."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from tilefit.ir.address import spread, typical_stride, volume
from tilefit.ir.dtypes import DType
from tilefit.ir.index import Axis, Index, ceildiv, estimate, exact_quotient, minimum
from tilefit.ir.kernel import Buffer, Read, Register
from tilefit.ir.scalar import Scalar, Within, const, within
from tilefit.ir.term import substitute
from tilefit.ir.workgroup import AwaitCopies, EndCopyGroup, StartCopy
from tilefit.schedule.builder import holds
from tilefit.schedule.gpu.cost import (
    BARRIER_LATENCY,
    BARRIER_SLOTS,
    Rounds,
    moved_bytes,
    planned_size,
)
from tilefit.schedule.gpu.plan import Workgroup
from tilefit.schedule.gpu.vectors import WIDEST_BYTES, ThreadLanes, main_read, widest_vector
from tilefit.schedule.vectorize import Bounds
from tilefit.targets.gpu import GpuTarget

BANK_CHUNKS = 8  # of 16 bytes, in one row of banks


@dataclass(frozen=True)
class Factor:
    """One side of a product, as a matrix of `outer` by `depth`, each flattened."""

    value: Scalar
    outer: tuple[Axis, ...]
    depth: tuple[Axis, ...]

    @cached_property
    def _widths(self) -> tuple[int, int]:
        most = WIDEST_BYTES // self.value.dtype.size
        along_outer = widest_vector(self.value, self.outer, most)
        return along_outer, widest_vector(self.value, self.depth, most)

    @cached_property
    def is_transposed(self) -> bool:
        """Whether it lies in memory along `outer`. Its tile in shared memory then does too."""
        read = main_read(self.value)
        if self._widths[0] != self._widths[1] or read is None or not self.outer:
            return self._widths[0] > self._widths[1]
        outer, depth = (typical_stride(read.address, a[-1]) for a in (self.outer, self.depth))
        return 0 < outer < depth

    @cached_property
    def width(self) -> int:
        """How many elements a thread brings at once. They fill a word at the least."""
        return max(*self._widths, 4 // self.value.dtype.size)

    @cached_property
    def is_plain_copy(self) -> bool:
        value = self.value
        if isinstance(value, Within) and value.fill is const(0, value.dtype):
            value = value.value
        return isinstance(value, Read) and self.width == max(self._widths)

    @cached_property
    def sizes(self) -> tuple[int, int]:
        return planned_size(self.outer), planned_size(self.depth)

    def traffic(self, outer: int, depth: int) -> float:
        """The bytes of global memory that one tile moves."""
        size = self.value.dtype.size
        run = min(outer, self.sizes[0]) if self.is_transposed else min(depth, self.sizes[1])
        return outer * depth * size * moved_bytes(run * size)

    def element(self, at: Mapping[Axis, Index], outer: Index, depth: Index, lane: Index) -> Scalar:
        """Zero beyond the depth. Results beyond `outer` are dropped, so the last row repeats."""
        size = volume(self.outer)
        width = lane.extent if isinstance(lane, Axis) and self.is_transposed else 1
        vectors, which = exact_quotient(size, width), exact_quotient(outer - lane, width)
        if width != 1 and vectors is not None and which is not None:
            outer = minimum(which, vectors - 1) * width + lane
        else:
            outer = minimum(outer, size - 1)
        place = {**at, **spread(outer, self.outer), **spread(depth, self.depth)}
        return within([(depth, volume(self.depth))], substitute(self.value, place), 0)

    def from_corner(self, at: Mapping[Axis, Index], first: Index, start: Index) -> Element:
        return lambda outer, depth, lane: self.element(at, first + outer, start + depth, lane)

    def tile(self, name: str, outer: int, depth: int, stages: int) -> Tile:
        return Tile(name, self.value.dtype, outer, depth, self.is_transposed, stages)


class Tile(NamedTuple):
    """`stages` matrices of `outer` by `depth` in shared memory.

    Padding spreads rows over the banks. It counts in chunks of 16 bytes: `padding` after each row,
    and `skew` more after every `skew_rows`.
    """

    name: str
    dtype: DType
    outer: int
    depth: int
    is_transposed: bool
    stages: int = 1
    padding: int = 0
    skew: int = 0
    skew_rows: int = 1

    @property
    def shape(self) -> tuple[int, int]:
        return (self.depth, self.outer) if self.is_transposed else (self.outer, self.depth)

    @property
    def chunks(self) -> int:
        """In a row."""
        return self.shape[1] * self.dtype.size // WIDEST_BYTES

    def padded(self, together: int = BANK_CHUNKS) -> Tile:
        """Any eight rows start in different banks, and `together` rows share the banks evenly."""
        step = BANK_CHUNKS // together
        if step in (1, BANK_CHUNKS) or self.chunks % step:
            return self._replace(padding=1 - self.chunks % 2)
        return self._replace(padding=(step - self.chunks) % (2 * step), skew=1, skew_rows=together)

    @property
    def pitch(self) -> int:
        return self.shape[1] + self.padding * (WIDEST_BYTES // self.dtype.size)

    def _row_start(self, row: Index) -> Index:
        skew = self.skew * (WIDEST_BYTES // self.dtype.size)
        return row * self.pitch + row // self.skew_rows * skew

    @property
    def _stage_size(self) -> int:
        return estimate(self._row_start(self.shape[0]))

    @property
    def buffer(self) -> Buffer:
        return Buffer(self.name, self.dtype, self.stages * self._stage_size)

    def at(self, outer: Index, depth: Index, stage: Index = 0) -> Read:
        row, column = (depth, outer) if self.is_transposed else (outer, depth)
        return self.buffer.at(stage * self._stage_size + self._row_start(row) + column)


Element = Callable[[Index, Index, Index], Scalar]
"""A factor's value, from its position in one step's tile and the lane that runs through that."""


@dataclass(frozen=True)
class Feed:
    """The tiles of a factor, from row `first` on, and the part of each that this thread brings."""

    group: Workgroup
    factor: Factor
    tile: Tile
    at: Mapping[Axis, Index]
    first: Index
    start: Index = 0  # along the depth

    @cached_property
    def lanes(self) -> ThreadLanes:
        return self.group.lanes(min(self.factor.width, self.tile.shape[1]))

    def _position(self, number: Index) -> tuple[Index, Index, Bounds]:
        rows, length = self.tile.shape
        in_row = length // self.lanes.count
        piece = number * self.group.threads + self.group.thread
        row, column = piece // in_row % rows, piece % in_row * self.lanes.count + self.lanes.lane
        chunks = self.tile.chunks
        if self.tile.padding and chunks in (2, 4) and rows % BANK_CHUNKS == 0:
            # Short rows that are written together must lie `chunks` apart to share no bank.
            together, within_block = BANK_CHUNKS // chunks, row % BANK_CHUNKS
            block = row // BANK_CHUNKS * BANK_CHUNKS
            row = block + within_block % together * chunks + within_block // together
        outer, depth = (column, row) if self.tile.is_transposed else (row, column)
        return outer, depth, ((piece, rows * in_row),)

    @cached_property
    def _count(self) -> int:
        return -(-self.tile.outer * self.tile.depth // (self.lanes.count * self.group.threads))

    @cached_property
    def _positions(self) -> list[tuple[Index, Index, Bounds]]:
        return list(map(self._position, range(self._count)))

    def _value(self, step: Index, outer: Index, depth: Index) -> Scalar:
        position = self.start + step * self.tile.depth + depth
        return self.factor.element(self.at, self.first + outer, position, self.lanes.lane)

    def fetch(self, step: Index) -> list[Scalar]:
        return [self.lanes.value(self._value(step, *place)) for *place, _ in self._positions]

    def put(self, stage: Index, values: Sequence[Scalar]) -> None:
        for (outer, depth, bounds), value in zip(self._positions, values, strict=True):
            self.lanes.write(self.tile.at(outer, depth, stage), value, bounds)

    def start_copies(self, step: Index, stage: Index) -> None:
        for outer, depth, bounds in self._positions:
            for _ in self.lanes.where(bounds):
                place = self.tile.at(outer, depth, stage)
                value = self.lanes.value(self._value(step, outer, depth))
                if isinstance(value, Read) and value.lanes == self.lanes.count:
                    first = place.address - self.lanes.lane
                    self.group.add(StartCopy(Read(place.buffer, first, value.lanes, None), value))
                else:
                    self.lanes.write(place, value)

    def fill(self) -> None:
        """Brings the first tile, with no registers held for it."""
        for number in self.group.loop("piece", self._count):
            outer, depth, bounds = self._position(number)
            self.lanes.write(self.tile.at(outer, depth), self._value(0, outer, depth), bounds)


class Staging(NamedTuple):
    """Factors that step along one depth together, each with its tile."""

    factors: tuple[Factor, ...]
    tiles: tuple[Tile, ...]
    target: GpuTarget

    @staticmethod
    def can_copy(factors: Sequence[Factor], target: GpuTarget) -> bool:
        return "async_copy" in target.features and all(x.is_plain_copy for x in factors)

    @staticmethod
    def stage_counts(factors: Sequence[Factor], target: GpuTarget) -> tuple[int, ...]:
        return (1, 2, 3, 4) if Staging.can_copy(factors, target) else (1, 2)

    @property
    def stages(self) -> int:
        return self.tiles[0].stages

    @property
    def is_asynchronous(self) -> bool:
        """Otherwise the next tiles wait in registers."""
        return self.stages > 1 and self.can_copy(self.factors, self.target)

    @property
    def buffers(self) -> list[Buffer]:
        return [tile.buffer for tile in self.tiles]

    @property
    def _pieces(self) -> int:
        return sum(
            t.outer * t.depth // f.width for f, t in zip(self.factors, self.tiles, strict=True)
        )

    @property
    def _bytes(self) -> int:
        return sum(tile.outer * tile.depth * tile.dtype.size for tile in self.tiles)

    def registers(self, threads: int) -> int:
        """Each piece has an address too."""
        return (self._pieces + (0 if self.is_asynchronous else self._bytes // 4)) // threads

    def describe(self) -> str:
        kind = "asynchronous stages" if self.is_asynchronous else "stages"
        return f"{self.stages} {kind}" if self.stages > 1 else "1 stage"

    def rounds(self, steps: int, product: Rounds, threads: int) -> Rounds:
        """The work of the steps, given that of one step's product."""
        sides = zip(self.factors, self.tiles, strict=True)
        moved = sum(factor.traffic(tile.outer, tile.depth) for factor, tile in sides)
        barriers = 1 if self.stages > 1 else 2
        slots = (
            self._pieces * (2 if self.is_asynchronous else 4) + barriers * BARRIER_SLOTS * threads
        )
        arithmetic = product.arithmetic + slots / self.target.machine.multiplies
        shared, ahead = product.shared_bytes + self._bytes, max(self.stages - 1, 1)
        return Rounds(steps, arithmetic, shared, moved, barriers * BARRIER_LATENCY, ahead)


class Pipeline:
    """Steps along a depth through staged tiles, while later ones are on their way.

    `firsts` are each factor's first row, and `start` is where along the depth the steps begin.
    """

    def __init__(
        self, group: Workgroup, staging: Staging, at: Mapping[Axis, Index], depth: Index
    ) -> None:
        self._group, self._staging, self._at = group, staging, at
        self._steps = ceildiv(depth, staging.tiles[0].depth)
        self._held: list[list[Register]] = []

    def _feeds(self, firsts: Sequence[Index], start: Index) -> list[Feed]:
        sides = zip(self._staging.factors, self._staging.tiles, firsts, strict=True)
        return [Feed(self._group, *side[:2], self._at, side[2], start) for side in sides]

    def _request(self, feeds: Sequence[Feed], step: Index) -> None:
        group, inside = self._group, minimum(step, self._steps - 1) if step != 0 else 0
        if self._staging.is_asynchronous:
            for _ in group.when(holds([(step, self._steps)])):
                for feed in feeds:
                    feed.start_copies(inside, step % self._staging.stages)
            group.add(EndCopyGroup())
        elif not self._held:
            self._held = [
                [group.let("held", x, f.lanes.count) for x in f.fetch(inside)] for f in feeds
            ]
        elif step == 0 or self._steps != 1:  # after the last step, this loads that one again
            for feed, registers in zip(feeds, self._held, strict=True):
                for register, value in zip(registers, feed.fetch(inside), strict=True):
                    group.assign(register, value)

    @property
    def _ahead(self) -> int:
        return self._staging.stages - 1 if self._staging.is_asynchronous else 1

    def begin(self, firsts: Sequence[Index], start: Index = 0) -> None:
        """Asks for the first tiles. Other work may come between this and `steps`."""
        for step in range(self._ahead):
            self._request(self._feeds(firsts, start), step)

    def steps(self, firsts: Sequence[Index], start: Index = 0) -> Iterator[tuple[Index, Index]]:
        """A loop that gives each step, and the stage that holds its tiles.

        A barrier stands before the first step and after the last, so the tiles are then free.
        """
        group, stages, feeds = self._group, self._staging.stages, self._feeds(firsts, start)
        for step in group.loop("step", self._steps):
            if self._staging.is_asynchronous:
                group.add(AwaitCopies(stages - 2))
            for feed, registers in zip(feeds, self._held, strict=False):
                feed.put(step % stages, registers)
            group.barrier()
            self._request(feeds, step + self._ahead)
            yield step, step % stages
            if stages == 1:
                group.barrier()
        if stages > 1:
            group.barrier()
