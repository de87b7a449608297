"""The contraction family: matrix products and convolutions, as register tiles over packed panels.

A tile broadcasts scalars from `height` rows of the left operand against one panel of the right.
K is cut into segments: stretches of its innermost axis, at least one for each tap of a window.
Within a segment each row is a plain pointer, as in an indirect convolution. If the tap lies in the
padding, it points to a row of fill values.

A left operand that is more than a load is first computed into scratch ("staged"). Narrow weights
are decoded in registers if one tile holds all the rows, and otherwise into scratch, once per task.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple, TypeAlias

from tilefit.ir.address import axes_in, delinearize, points, stride_along, unravel, volume
from tilefit.ir.cached import cached_property
from tilefit.ir.evaluation import estimate
from tilefit.ir.guard import is_often_one
from tilefit.ir.index import Axis, Index, at_most, ceildiv, clamp, interval, maximum, minimum, terms
from tilefit.ir.kernel import Buffer, Prefetch, Read, Register, Shuffle, View, Write
from tilefit.ir.patterns.contraction import Contraction
from tilefit.ir.rounding import ceil_div, round_up
from tilefit.ir.scalar import Dynamic, Scalar, Within, const, dynamic, index_value
from tilefit.ir.term import find, rewrite, substitute
from tilefit.schedule.builder import FALSE, TRUE, KernelBuilder, in_bounds, less
from tilefit.schedule.cpu.cost import FEW_ROWS, Sizes, op_cycles
from tilefit.schedule.cpu.operands import Operands
from tilefit.schedule.cpu.plan import CpuPlan
from tilefit.schedule.cpu.register_tile import UNROLL, add_pairs, add_products, k_loop, unrolling
from tilefit.schedule.cpu.vector_loop import Vector, vector_loop
from tilefit.schedule.plan import Parameters
from tilefit.schedule.vectorize import Bounds, Lanes

_CYCLES_FROM_MEMORY = 8
_LONG_EPILOGUE = 16  # cycles for a vector, beside which a loop costs nothing
_NARROW_PANEL = 24
_SHORT_K = 160
_LARGE_RESULT = 1 << 18  # elements
_SHORT_EPILOGUE = 6  # cycles
_MOST_PREFETCHES = 4  # in a round of the unrolled loop

# From a tile and a segment's slot, what to prefetch in each round of the unrolled loop.
_Prefetch: TypeAlias = Callable[[Index, Index], Callable[[Index], None]]


class _Cut(NamedTuple):
    """How one call cuts K."""

    segment: Index
    segments: Index
    pieces: Index  # segments in a tap
    blocks: Index


@dataclass(frozen=True)
class ContractionPlan(CpuPlan):
    family = "contraction"

    operands: Operands
    lanes: int
    height: int  # rows in a tile
    width: int  # columns in a panel
    segment: int  # the most of K in a segment
    segments: int  # in a block of K
    tiles: int  # in a task
    panels: int  # in a task
    prefetch: bool
    span: int = 1  # panels in a tile
    for_few_rows: tuple[int, int] | None = None  # `segment` and `segments` in such a call

    def parameters(self) -> Parameters:
        return {
            "tile_rows": self.height,
            "tile_columns": self.span * self.width,
            "task_rows": self.tiles * self.height,
            "task_columns": self.panels * self.width,
            "depth": self.segment * self.segments,
        }

    def describe(self) -> str:
        block = self.tiles * self.height, self.panels * self.width, self.segment * self.segments
        tile = f"{self.height}x{self.span * self.width}"
        text = f"contraction: tiles of {tile}, blocks of {'x'.join(map(str, block))}"
        if self.is_staged:
            text += ", staged"
        if self.operands.is_decoded:
            text += ", narrow weights"
        if self.operands.group > 1:
            text += f", dots of {self.operands.group}"
        return text

    def cycles(self) -> Index:
        """With few rows, most cycles go to waiting for the right operand."""
        contraction, k_size = self.contraction, volume(self.contraction.k_axes)
        work = volume(self.nest.axes) * (k_size + 2 * op_cycles(self.nest.body))
        weights = volume((*contraction.batch, *contraction.columns)) * k_size
        waiting = weights * (_CYCLES_FROM_MEMORY if self.prefetch else 1)  # for each vector
        return (work + 2 * waiting) // (2 * self.lanes)

    @property
    def contraction(self) -> Contraction:
        return self.operands.contraction

    @property
    def direct(self) -> Within | None:
        return self.operands.direct

    @cached_property
    def shares_weights(self) -> Scalar:
        """The condition under which several tiles use the weights that are decoded."""
        is_shared = less(self.height, volume(self.contraction.rows))
        return is_shared if self.operands.is_decoded else FALSE

    @cached_property
    def widened(self) -> Buffer:
        """A panel of decoded weights, in one block of K."""
        return Buffer(
            "widened", self.contraction.total.dtype, self.segments * self.segment * self.width
        )

    @property
    def is_staged(self) -> bool:
        return self.direct is None

    @property
    def is_padded(self) -> bool:
        return self.direct is not None and bool(self.direct.bounds)

    def _cut(self, segment: int, segments: int) -> _Cut:
        *taps, inner = self.contraction.k_axes
        pieces = ceildiv(inner.extent, segment)
        return _Cut(segment, segments, pieces, maximum(ceildiv(volume(taps) * pieces, segments), 1))

    @cached_property
    def cut(self) -> _Cut:
        usual = self._cut(self.segment, self.segments)
        if self.for_few_rows is None:
            return usual
        is_few = clamp(FEW_ROWS + 1 - volume(self.contraction.rows), 0, 1)
        pairs = zip(usual, self._cut(*self.for_few_rows), strict=True)
        return _Cut(*(a + is_few * (b - a) for a, b in pairs))

    @cached_property
    def _accesses(self) -> list[Read]:
        """Those of the epilogue."""
        operands = set(find(Read, self.contraction.total))
        return [x for x in find(Read, self.nest.store, self.nest.body) if x not in operands]

    @cached_property
    def streamed(self) -> list[Read]:
        """A large result and the residual that is added to it, if K is too short to hide them."""
        contraction, (column,) = self.contraction, self.contraction.columns
        if len(contraction.rows) != 1 or points(contraction.k_axes) > _SHORT_K:
            return []
        axes = set(self.nest.axes)
        whole = (x for x in self._accesses if axes_in(x) == axes and not find(Dynamic, x))
        found = [x for x in whole if stride_along(x.address, column) == 1]
        return found if len(found) > 1 and points(self.nest.axes) >= _LARGE_RESULT else []

    @cached_property
    def is_short(self) -> bool:
        """Whether K and the epilogue are so short that the epilogue is unrolled, on registers."""
        nest, (column,) = self.nest, self.contraction.columns
        if self.cut.blocks != 1 or self.span > 1 or not isinstance(column.extent, int):
            return False
        return (
            points(self.contraction.k_axes) <= _SHORT_K
            and op_cycles(nest.body) <= _SHORT_EPILOGUE
            and self.stores_vectors
        )

    @cached_property
    def stores_vectors(self) -> bool:
        """Whether no access of the epilogue goes lane by lane."""
        (column,) = self.contraction.columns
        return all(stride_along(access.address, column) in (0, 1) for access in self._accesses)

    @cached_property
    def sums(self) -> Buffer:
        """One tile on its way to the epilogue, or a task's tiles between blocks of K."""
        count = self.span if self.cut.blocks == 1 else self.tiles * self.panels
        return Buffer("sums", self.contraction.total.dtype, count * self.height * self.width)

    @cached_property
    def rows(self) -> Buffer:
        """A task's share of the left operand if that is staged, and else one row of padding."""
        count = self.tiles * self.height * self.segments if self.is_staged else 1
        return Buffer(
            "rows", self.contraction.lhs.dtype, count * self.row_pitch * self.operands.group
        )

    @property
    def row_pitch(self) -> int:
        return round_up(self.segment, self.lanes)

    def scratch(self) -> tuple[Buffer, ...]:
        buffers = [] if self.is_short else [self.sums]
        if self.is_staged or self.is_padded:
            buffers.append(self.rows)
        if self.shares_weights is not FALSE:
            buffers.append(self.widened)
        return tuple(buffers)

    def emit(self, builder: KernelBuilder) -> None:
        _Emitter(self, builder).task()


class _Emitter:
    def __init__(self, plan: ContractionPlan, builder: KernelBuilder) -> None:
        self.plan, self.builder, self.contraction = plan, builder, plan.contraction
        self.operands, self.lanes = plan.operands, Lanes(builder, plan.lanes)
        (self.column,), self.inner = self.contraction.columns, self.contraction.k_axes[-1]
        self.row_count = volume(self.contraction.rows)
        self.tile_count = ceildiv(self.row_count, plan.height)
        self.panel_count = ceildiv(self.column.extent, plan.width)
        down, across = ceildiv(self.tile_count, plan.tiles), ceildiv(self.panel_count, plan.panels)
        # A thread gets neighbouring tasks, so it has either its own weights or its own rows. Rows
        # count twice, since the kernels before and after find them in that thread's cache.
        sizes = Sizes.of(self.contraction)
        if sizes.rows * (sizes.k + sizes.columns) < sizes.k * sizes.columns:
            batch, self.across, self.down = builder.parallel(
                volume(self.contraction.batch), across, down
            )
        else:
            batch, self.down, self.across = builder.parallel(
                volume(self.contraction.batch), down, across
            )
        self.batch = unravel(batch, self.contraction.batch)
        self.cut = (
            _Cut(*map(self._named, _Cut._fields, plan.cut)) if plan.for_few_rows else plan.cut
        )
        self.keeps_sums = self._named("keeps_sums", clamp(plan.cut.blocks - 1, 0, 1))

    def _named(self, name: str, index: Index) -> Index:
        """Computed once, since a sum would be multiplied out in each address that it goes into."""
        if isinstance(index, int):
            return index
        unit = math.gcd(*terms(index).values())
        value = self.builder.let(name, index_value(index // unit))
        return unit * dynamic(value, interval(index // unit)[1] + 1)

    def task(self) -> None:
        plan, builder = self.plan, self.builder
        if plan.direct is not None and plan.is_padded:
            fill, count = self.lanes.value(plan.direct.fill), plan.lanes * self.operands.group
            for vector in builder.loop("v", plan.row_pitch // plan.lanes):
                builder.add(Write(Read(plan.rows, vector * count, count, None), fill))
        for block in builder.loop("block", self.cut.blocks):
            if plan.is_staged:
                self._stage(block)
            spans = ceildiv(self.panel_count, plan.span)
            for span in builder.block_of("panel", spans, self.across, plan.panels // plan.span):
                panel = span * plan.span
                prefetch = self._prefetcher(block, panel)
                for _ in builder.when(plan.shares_weights):
                    self._widen(block, panel)
                for tile in builder.block_of("tile", self.tile_count, self.down, plan.tiles):
                    any_height = partial(self._tile_of_any_height, block, panel, tile, prefetch)
                    builder.branch(
                        plan.shares_weights,
                        partial(any_height, self._heights(), is_widened=True),
                        partial(any_height, self._heights(), is_widened=False),
                    )
                    finish = partial(self._epilogues, panel, tile)
                    if not plan.is_short:
                        builder.branch(less(self.cut.blocks - 2, block), finish)

    def _heights(self) -> list[int]:
        """Shorter tiles for the last rows, which would otherwise be computed several times."""
        height, rest = self.plan.height, self.row_count % self.plan.height
        if not isinstance(rest, int):
            is_served = self.plan.nest.guard or not is_often_one(self.row_count)
            one = [] if is_served else [1]  # under a guard, a single row has its own kernel
            return sorted({*one, ceil_div(height, 2), height})
        is_wasteful = rest and (height - rest) * 50 > estimate(self.row_count)
        return [rest, height] if is_wasteful else [height]

    def _tile_of_any_height(
        self,
        block: Index,
        panel: Index,
        tile: Index,
        prefetch: _Prefetch,
        heights: list[int],
        *,
        is_widened: bool,
    ) -> None:
        (shortest, *taller), place = heights, (block, panel, tile, prefetch)
        self.builder.branch(
            less(self.row_count - tile * self.plan.height, shortest + 1) if taller else TRUE,
            partial(self._tile, *place, shortest, is_widened=is_widened),
            partial(self._tile_of_any_height, *place, taller, is_widened=is_widened),
        )

    def _start(self, segment: Index) -> dict[Axis, Index]:
        *taps, inner = self.contraction.k_axes
        *at, piece = delinearize(segment, [*(tap.extent for tap in taps), self.cut.pieces])
        return dict(zip((*taps, inner), (*at, piece * self.cut.segment), strict=True))

    def _segments(self, block: Index) -> Iterator[tuple[Index, dict[Axis, Index], Index]]:
        """For each segment of a block: its slot, where in K it starts, and its length."""
        cut, whole = self.cut, self.inner.extent
        count = volume(self.contraction.k_axes[:-1]) * cut.pieces
        unit = UNROLL if whole % UNROLL == 0 and cut.segment % UNROLL == 0 else 1
        is_single = cut.segments == 1 and at_most(1, volume(self.contraction.k_axes))
        each = self.builder.block_of("segment", count, block, cut.segments)
        for segment in [block] if is_single else each:
            start = self._start(segment)
            # In this form the loop over K can see that it has no remainder.
            length = unit * minimum(cut.segment // unit, (whole - start[self.inner]) // unit)
            is_fixed = isinstance(cut.segments, int)  # a remainder then shows the slot's range
            slot = segment % cut.segments if is_fixed else segment - block * cut.segments
            yield slot, start, length

    def _at_row(self, row: Index) -> dict[Axis, Index]:
        return self.batch | unravel(row, self.contraction.rows)

    def _staged_at(self, row: Index, slot: Index) -> Index:
        plan = self.plan
        return (row % (plan.tiles * plan.height) * plan.segments + slot) * plan.row_pitch

    def _stage(self, block: Index) -> None:
        plan, builder, lanes = self.plan, self.builder, self.lanes
        for row in builder.block_of("row", self.row_count, self.down, plan.tiles * plan.height):
            for slot, start, length in self._segments(block):
                vectors = plan.row_pitch // plan.lanes
                for vector in builder.loop("v", vectors, stop=ceildiv(length, plan.lanes)):
                    k = vector * plan.lanes + lanes.lane
                    at = self._at_row(row) | start | {self.inner: start[self.inner] + k}
                    value = lanes.value(substitute(self.contraction.lhs, at), ((k, length),))
                    lanes.write(Read(plan.rows, self._staged_at(row, slot) + k, 1, None), value)

    def _row_pointer(
        self, row: Index, slot: Index, start: dict[Axis, Index]
    ) -> tuple[Buffer, Index]:
        """A view of one row of the left operand in one segment, and its stride."""
        plan, view = self.plan, Buffer(self.builder.name("row"), self.contraction.lhs.dtype)
        if plan.direct is None:
            self.builder.add(View(view, plan.rows, self._staged_at(row, slot)))
            return view, 1
        at, read = self._at_row(row) | start, plan.direct.value
        assert isinstance(read, Read)
        inside = in_bounds(
            [(substitute(index, at), extent) for index, extent in plan.direct.bounds]
        )
        guard = (inside, plan.rows) if plan.direct.bounds else ()
        self.builder.add(View(view, read.buffer, substitute(read.address, at), *guard))
        return view, stride_along(read.address, self.inner) or 0

    def _sums_at(self, panel: Index, tile: Index) -> Index:
        plan = self.plan
        slot = panel % plan.panels * plan.tiles + tile % plan.tiles
        slot = self.keeps_sums * slot + (1 - self.keeps_sums) * (panel % plan.span)
        return slot * plan.height * plan.width

    def _tile(
        self,
        block: Index,
        panel: Index,
        tile: Index,
        prefetch: _Prefetch,
        height: int,
        *,
        is_widened: bool,
    ) -> None:
        plan, builder, zero = self.plan, self.builder, const(0, self.contraction.total.dtype)
        columns = [(n, c) for n in range(plan.span) for c in range(0, plan.width, plan.lanes)]
        sums = [[builder.let("sum", zero, plan.lanes) for _ in columns] for _ in range(height)]
        places = {
            total: Read(
                plan.sums, self._sums_at(panel + n, tile) + r * plan.width + c, plan.lanes, None
            )
            for r, row in enumerate(sums)
            for (n, c), total in zip(columns, row, strict=True)
        }

        def resume() -> None:
            for total, place in places.items():
                builder.assign(total, place)

        unroll = unrolling(len(places)) if height == plan.height else 1  # the others run seldom
        if plan.prefetch or plan.streamed:
            unroll = UNROLL  # which the prefetches count on
        pairs = [
            [builder.let("pairs", zero, 2 * plan.lanes) for _ in row]
            for row in sums
            if self.operands.has_float_pairs
        ]
        if not pairs:
            builder.branch(less(0, block), resume)
        panels = [panel, *(minimum(panel + n, self.panel_count - 1) for n in range(1, plan.span))]
        rows = [minimum(tile * plan.height + r, self.row_count - 1) for r in range(height)]
        if plan.width <= _NARROW_PANEL and points(self.contraction.k_axes) > _SHORT_K:
            self._prefetch_epilogue(rows, panel)
        for slot, start, length in self._segments(block):
            left = partial(self._left, [self._row_pointer(row, slot, start) for row in rows])
            readers = [self._right_operand(x, slot, start, is_widened=is_widened) for x in panels]
            right = partial(self._right, readers)
            ahead = partial(self._fetch_ahead, prefetch(tile, slot), panel, tile)
            add_products(builder, pairs or sums, left, right, length, plan.segment, ahead, unroll)
        if pairs:
            builder.branch(less(0, block), resume)
            add_pairs(builder, sums, pairs)
        if plan.is_short:
            self._finish_in_registers(rows, panel, sums)
            return
        for total, place in places.items():
            builder.add(Write(place, total))

    def _left(self, pointers: Sequence[tuple[Buffer, Index]], row: int, k: Index) -> Scalar:
        view, stride = pointers[row]
        read = Read(view, k * stride, self.operands.group, None)
        return Shuffle(read, (0, 1) * self.plan.lanes) if self.operands.has_float_pairs else read

    def _right(
        self, readers: Sequence[Callable[[int, Index], Scalar]], vector: int, k: Index
    ) -> Scalar:
        panel, vector = divmod(vector, self.plan.width // self.plan.lanes)
        return readers[panel](vector, k)

    def _right_operand(
        self, panel: Index, slot: Index, start: dict[Axis, Index], *, is_widened: bool
    ) -> Callable[[int, Index], Scalar]:
        """Gives a vector of a segment, by its number in the panel and its step."""
        plan, group = self.plan, self.operands.group
        at = self.batch | start | {self.column: panel * plan.width}
        first = slot * plan.segment * plan.width
        rhs = plan.widened.at(first) if is_widened else substitute(self.contraction.rhs, at)
        view = self.builder.view(rhs.buffer, rhs.address) if isinstance(rhs, Read) else None

        def read(vector: int, k: Index) -> Scalar:
            column = vector * plan.lanes
            if view is not None:
                address = (k * plan.width + column) * group
                return self.operands.widen_pairs(Read(view, address, plan.lanes * group, None))
            lane = at[self.column] + column + self.lanes.lane
            place = at | {self.inner: at[self.inner] + k, self.column: lane}
            return self.lanes.value(substitute(self.contraction.rhs, place))

        return read

    def _widen(self, block: Index, panel: Index) -> None:
        plan = self.plan
        for slot, start, length in self._segments(block):
            right = self._right_operand(panel, slot, start, is_widened=False)
            for k in k_loop(self.builder, length, plan.segment):
                for vector in range(plan.width // plan.lanes):
                    address = (slot * plan.segment + k) * plan.width + vector * plan.lanes
                    place = Read(plan.widened, address, plan.lanes, None)
                    self.builder.add(Write(place, right(vector, k)))

    def _prefetcher(self, block: Index, panel: Index) -> _Prefetch:
        """Each tile of a task prefetches its share of the weights that come next."""
        plan, weights, pitch = self.plan, self.operands.weights, self.operands.pitch
        if weights is None or not plan.prefetch or plan.span > 1:
            return lambda _tile, _slot: lambda _number: None
        line, tiles = 64 // weights.dtype.size, minimum(plan.tiles, self.tile_count)
        fewest = tiles if isinstance(tiles, int) else 1
        count = min(math.ceil(pitch * UNROLL / fewest / line), _MOST_PREFETCHES) or 1
        step = self._named("step", minimum(ceildiv(math.ceil(pitch * UNROLL / count), tiles), line))
        # After a task's last panel comes its first in the next block of K, and then the next task.
        is_last = self._named("is_last", clamp(panel % plan.panels + 2 - plan.panels, 0, 1))
        goes_on = self._named("goes_on", clamp(self.cut.blocks - 1 - block, 0, 1))
        next_panel = self._named("next_panel", panel + 1 - is_last * goes_on * plan.panels)
        next_block = self._named("next_block", block + is_last * (goes_on * (block + 1) - block))
        at = self._start(next_block * self.cut.segments) | {self.column: next_panel * plan.width}
        ahead = self.builder.view(weights.buffer, substitute(weights.address, self.batch | at))

        def share(tile: Index, slot: Index) -> Callable[[Index], None]:
            turn = (slot * tiles + tile % plan.tiles) * (self.cut.segment // UNROLL)
            own = self.builder.view(ahead, turn * count * step)

            def prefetch(number: Index) -> None:
                for n in range(count):
                    self.builder.add(Prefetch(own, (number * count + n) * step))

            return prefetch

        return share

    def _fetch_ahead(
        self, weights: Callable[[Index], None], panel: Index, tile: Index, number: Index
    ) -> None:
        """What one round of the unrolled loop prefetches: weights, and for the tile's epilogue."""
        plan = self.plan
        weights(number)
        for access in plan.streamed:
            line = 64 // access.dtype.size
            across = ceil_div(plan.width, line)
            step = ceil_div(plan.height * across, max(plan.segment // UNROLL, 1))
            for n in range(min(step, _MOST_PREFETCHES)):
                at = minimum(number * step + n, plan.height * across - 1)
                place = self._at_row(tile * plan.height + at // across)
                place[self.column] = panel * plan.width + at % across * line
                self.builder.add(Prefetch(access.buffer, substitute(access.address, place)))

    def _prefetch_epilogue(self, rows: Sequence[Index], panel: Index) -> None:
        """In a narrow panel a residual's lines lie far apart, so the hardware does not see them."""
        contraction, width = self.contraction, self.plan.width
        operands = find(Read, contraction.total)
        for read in find(Read, self.plan.nest.body):
            if read in operands or read.free.isdisjoint(contraction.rows) or find(Dynamic, read):
                continue
            if stride_along(read.address, self.column) == 1:
                for row, column in itertools.product(rows, range(0, width, 64 // read.dtype.size)):
                    at = self._at_row(row) | {self.column: panel * width + column}
                    self.builder.add(Prefetch(read.buffer, substitute(read.address, at)))

    def _finish(self, total: Register, row: Index, column: Index, bounds: Bounds) -> None:
        nest, at = self.plan.nest, self._at_row(row) | {self.column: column}
        body = rewrite(nest.body, {self.contraction.total: total}.get)
        self.lanes.write(substitute(nest.store, at), substitute(body, at), bounds)

    def _finish_in_registers(
        self, rows: Sequence[Index], panel: Index, sums: Sequence[Sequence[Register]]
    ) -> None:
        """A tile that overhangs has the last row several times, and writes it as often."""
        for row, totals in zip(rows, sums, strict=True):
            for vector, total in enumerate(totals):
                column = panel * self.plan.width + vector * self.plan.lanes + self.lanes.lane
                self._finish(total, row, column, ((column, self.column.extent),))

    def _epilogues(self, first: Index, tile: Index) -> None:
        span = self.plan.span
        if span == 1:
            self._epilogue(first, tile)
            return
        for n in self.builder.loop("part", span, stop=self.panel_count - first):
            self._epilogue(first + n, tile)

    def _epilogue(self, panel: Index, tile: Index) -> None:
        plan, builder, lanes = self.plan, self.builder, self.lanes
        first_row, first_column = tile * plan.height, panel * plan.width
        vectors_in_panel = plan.width // plan.lanes
        is_brief = op_cycles(plan.nest.body) < _LONG_EPILOGUE and plan.stores_vectors
        unroll = vectors_in_panel if is_brief else 1

        def write(row: Index, vectors: Sequence[Vector]) -> None:
            for vector in vectors:
                address = self._sums_at(panel, tile) + row * plan.width + vector.position
                total = builder.let("sum", lanes.value(plan.sums.at(address)))
                self._finish(total, first_row + row, first_column + vector.position, vector.bounds)

        def store(columns: Index) -> None:
            for row in builder.loop("row", plan.height, stop=self.row_count - first_row):
                if isinstance(columns, int):
                    vector_loop(lanes, columns, unroll, partial(write, row))
                    continue
                for v in builder.loop("v", vectors_in_panel, stop=ceildiv(columns, plan.lanes)):
                    position = v * plan.lanes + lanes.lane
                    write(row, [Vector(position, ((position, columns),))])

        rest = self.column.extent % plan.width
        is_whole = TRUE if rest == 0 else less(first_column + plan.width - 1, self.column.extent)
        builder.branch(is_whole, partial(store, plan.width), partial(store, rest))
