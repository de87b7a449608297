"""The block contraction family: int8 activations times block-quantised weights.

A tile sums one block in integer registers, and then scales it into sums of f32.

With few rows the codes are unpacked in registers, and the weights stream through once. A tile's
panels then lie far apart, since a core reads several long streams faster than one. With many rows,
a task unpacks a chunk of K into scratch, and all its tiles read that from the first cache.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial

from tilefit.ir.address import points, unravel, volume
from tilefit.ir.cached import cached_property
from tilefit.ir.dtypes import F32, I16, I32
from tilefit.ir.index import Index, ceildiv, minimum
from tilefit.ir.kernel import Buffer, Dot, Read, Register, Stack, Write
from tilefit.ir.patterns.block_contraction import BlockContraction
from tilefit.ir.rounding import ceil_div
from tilefit.ir.scalar import Scalar, apply, bitcast, const
from tilefit.ir.term import rewrite, substitute
from tilefit.ir.value_range import MAGIC
from tilefit.schedule.builder import KernelBuilder, less
from tilefit.schedule.cpu.block_panels import BlockPanels
from tilefit.schedule.cpu.cost import op_cycles
from tilefit.schedule.cpu.plan import CpuPlan
from tilefit.schedule.plan import Parameters
from tilefit.schedule.vectorize import Lanes


@dataclass(frozen=True)
class BlockPlan(CpuPlan):
    """There are at least `height` rows and `vectors` panels, so a last tile can move back."""

    family = "block_contraction"

    products: tuple[BlockContraction, ...]
    lanes: int
    height: int  # rows in a tile
    panels: int  # of each product in a tile. The tiles of these panels for all rows are a strip
    tiles: int  # down a task
    strips: int  # across a task
    chunk: int  # blocks that are unpacked into scratch together, or 0
    unroll: int  # steps
    keeps_sums: bool  # in registers, and not in scratch
    paired_steps: int  # that sums of 16 bits can take, if the target multiplies bytes in pairs
    has_fma: bool
    is_plain: bool = False

    @property
    def is_fallback(self) -> bool:
        return self.is_plain

    @property
    def product(self) -> BlockContraction:
        """For what the products have in common, which is all but their weights."""
        return self.products[0]

    @property
    def vectors(self) -> int:
        """Of sums, in a row of a tile."""
        return self.panels * len(self.products)

    def parameters(self) -> Parameters:
        return {
            "tile_rows": self.height,
            "tile_columns": self.panels * self.lanes,
            "task_rows": self.tiles * self.height,
            "task_columns": self.strips * self.panels * self.lanes,
            "depth": self.chunk * self.product.size,
        }

    def describe(self) -> str:
        width = self.panels * self.lanes
        text = f"block contraction: tiles of {self.height}x{width}"
        text += f", tasks of {self.tiles * self.height}x{self.strips * width}"
        text += ", two products" * (len(self.products) > 1)
        text += f", int8 in blocks of {self.product.size}"
        return text + f", {self.chunk} unpacked at a time" * bool(self.chunk)

    def cycles(self) -> Index:
        """With few rows, most cycles go to waiting for the weights."""
        dots, k_size = (
            self.product.dots,
            len(self.products) * self.product.blocks * self.product.size,
        )
        work = volume(self.nest.axes) * (k_size // 3 + op_cycles(self.nest.body))
        return work // (2 * self.lanes) + volume((*dots.batch, *dots.columns)) * k_size // 16

    @property
    def chunks(self) -> int:
        return ceil_div(self.product.blocks, self.chunk) if self.chunk else 1

    @cached_property
    def sums(self) -> Buffer:
        """One tile on its way to the epilogue, or a task's tiles between chunks."""
        tiles = self.tiles if self.chunks > 1 else 1
        return Buffer("sums", F32, tiles * self.height * self.vectors * self.lanes)

    @cached_property
    def codes(self) -> Buffer:
        size = self.chunk * self.product.size * self.vectors * self.lanes
        return Buffer("codes", self.product.code.dtype, size)

    @cached_property
    def factors(self) -> Buffer:
        """For each block and column: the scale, its product with `-MAGIC`, and any offset."""
        return Buffer("factors", F32, self.chunk * 3 * self.vectors * self.lanes)

    def scratch(self) -> tuple[Buffer, ...]:
        return (self.sums, self.codes, self.factors) if self.chunk else (self.sums,)

    def emit(self, builder: KernelBuilder) -> None:
        _Emitter(self, builder).task()


class _Emitter:
    def __init__(self, plan: BlockPlan, builder: KernelBuilder) -> None:
        self.plan, self.builder, self.product = plan, builder, plan.product
        self.lanes, dots = Lanes(builder, plan.lanes), plan.product.dots
        (self.column,), (self.step, self.member) = dots.columns, dots.k_axes
        self.steps, self.group = points([self.step]), points([self.member])
        self.row_count = volume(dots.rows)
        self.tile_count = ceildiv(self.row_count, plan.height)
        self.panel_count = ceil_div(points(dots.columns), plan.lanes)
        self.strip_count = ceil_div(self.panel_count, plan.panels)
        batch, self.down, self.across = builder.parallel(
            volume(dots.batch),
            ceildiv(self.tile_count, plan.tiles),
            ceil_div(self.strip_count, plan.strips),
        )
        self.batch = unravel(batch, dots.batch)
        self.weights = [BlockPanels(x, self.lanes, self.batch) for x in plan.products]
        self.grid = [(r, v) for r in range(plan.height) for v in range(plan.vectors)]

    def task(self) -> None:
        plan, builder = self.plan, self.builder
        for strip in builder.block_of("strip", self.strip_count, self.across, plan.strips):
            for chunk in builder.loop("chunk", plan.chunks):
                for block, slot in self._blocks(chunk) if plan.chunk else ():
                    self._unpack(strip, block, slot)
                for tile in builder.block_of("tile", self.tile_count, self.down, plan.tiles):
                    number = tile % plan.tiles if plan.chunks > 1 else 0
                    sums = builder.view(plan.sums, number * len(self.grid) * plan.lanes)
                    self._tile(sums, tile, strip, chunk)
                    finish = partial(self._epilogue, sums, tile, strip)
                    builder.branch(less(plan.chunks - 2, chunk), finish)

    def _blocks(self, chunk: Index) -> Iterator[tuple[Index, Index]]:
        """Each block of a chunk, with its slot in scratch."""
        length = self.plan.chunk or self.product.blocks
        for slot in self.builder.loop("block", length, stop=self.product.blocks - chunk * length):
            yield chunk * length + slot, slot

    def _row(self, tile: Index, row: Index) -> Index:
        return _moved_back(tile, self.plan.height, self.row_count) + row

    def _panel(self, strip: Index, number: Index) -> Index:
        if self.plan.chunk:
            return _moved_back(strip, self.plan.panels, self.panel_count) + number
        return _moved_back(number, self.strip_count, self.panel_count) + strip

    def _source(self, strip: Index, vector: int) -> tuple[BlockPanels, Index]:
        """The weights and the panel behind a vector of a tile."""
        number, product = divmod(vector, len(self.weights))
        return self.weights[product], self._panel(strip, number)

    def _vector(self, buffer: Buffer, number: Index, group: int = 1) -> Read:
        return Read(buffer, number * self.plan.lanes * group, self.plan.lanes * group, None)

    def _tile(self, sums: Buffer, tile: Index, strip: Index, chunk: Index) -> None:
        plan, builder = self.plan, self.builder
        places = [self._vector(sums, n) for n in range(len(self.grid))]
        for _ in builder.when(less(chunk, 1)):
            for place in places:
                builder.add(Write(place, const(0, F32)))
        kept = [builder.let("sum", place) for place in places if plan.keeps_sums]
        for block, slot in self._blocks(chunk):
            self._prefetch(tile, strip, chunk, slot)
            dots = self._dots(tile, strip, block, slot)
            for v in range(plan.vectors):
                factors = self._factors(strip, v, block, slot)
                for r, n in enumerate(range(v, len(dots), plan.vectors)):
                    row = self._row(tile, r)
                    total = self._scaled((kept or places)[n], dots[n], factors, row, block)
                    builder.assign(kept[n], total) if kept else builder.add(Write(places[n], total))
        for place, total in zip(places, kept, strict=False):
            builder.add(Write(place, total))

    def _of_row(self, value: Scalar, row: Index, block: Index) -> Scalar:
        """The rows of the activations follow each other, so the last axis can count them all."""
        rows = self.product.dots.rows
        at = dict.fromkeys(rows, 0) | dict.fromkeys(rows[-1:], row)
        return substitute(value, self.batch | at | {self.product.block: block})

    def _decoded(self, strip: Index, vector: int, block: Index, step: Index) -> Scalar:
        weights, panel = self._source(strip, vector)
        return weights.codes(panel, block, step)

    def _decoded_factors(self, strip: Index, vector: int, block: Index) -> list[Scalar]:
        weights, panel = self._source(strip, vector)
        return weights.factors(panel, block)

    def _unpacked(self, slot: Index, vector: int, step: Index) -> Read:
        number = (slot * self.steps + step) * self.plan.vectors + vector
        return self._vector(self.plan.codes, number, self.group)

    def _unpacked_factor(self, slot: Index, vector: int, number: int) -> Read:
        return self._vector(self.plan.factors, (slot * self.plan.vectors + vector) * 3 + number)

    def _each_step(self, unroll: int) -> Iterator[Index]:
        unroll = min(self.steps, unroll)
        for number in self.builder.loop("k", self.steps // unroll):
            yield from (number * unroll + n for n in range(unroll))

    def _unpack(self, strip: Index, block: Index, slot: Index) -> None:
        builder, vectors = self.builder, range(self.plan.vectors)
        for step in self._each_step(8):  # so that each field's shift is a constant
            for v in vectors:
                code = self._decoded(strip, v, block, step)
                builder.add(Write(self._unpacked(slot, v, step), code))
        for v in vectors:
            scale, *offset = self._decoded_factors(strip, v, block)
            # Without its two lowest bits, its product with MAGIC is exact.
            scale = builder.let("scale", bitcast(bitcast(scale, I32) & -4, F32), self.plan.lanes)
            for n, value in enumerate((scale, scale * -MAGIC, *offset)):
                builder.add(Write(self._unpacked_factor(slot, v, n), value))

    def _factors(self, strip: Index, vector: int, block: Index, slot: Index) -> list[Register]:
        """The scale, its product with `-MAGIC` if the codes were unpacked, and any offset."""
        values: Sequence[Scalar] = self._decoded_factors(strip, vector, block)
        if self.plan.chunk:
            values = [self._unpacked_factor(slot, vector, n) for n in range(len(values) + 1)]
        return [self.builder.let("factor", value, self.plan.lanes) for value in values]

    def _dots(self, tile: Index, strip: Index, block: Index, slot: Index) -> Sequence[Scalar]:
        """For each vector of the tile, `start` plus the products of one block."""
        plan, builder, product = self.plan, self.builder, self.product
        starts = [self._of_row(product.start, self._row(tile, r), block) for r, _ in self.grid]
        no_pairs, in_pairs = _spread(const(0, I16), 2 * plan.lanes), plan.paired_steps >= self.steps
        dots = [
            builder.let("dot", no_pairs if in_pairs else _spread(x, plan.lanes)) for x in starts
        ]

        def right(vector: int, step: Index) -> Scalar:
            if plan.chunk:
                return self._unpacked(slot, vector, step)
            return self._decoded(strip, vector, block, step)

        for step in self._each_step(plan.unroll):
            codes = [builder.let("right", right(v, step)) for v in range(plan.vectors)]
            first = substitute(product.activation, {self.step: step, self.member: 0})
            for (r, v), dot in zip(self.grid, dots, strict=True):
                read = self._of_row(first, self._row(tile, r), block)
                assert isinstance(read, Read)
                group = Read(read.buffer, read.address, self.group, None)
                if plan.paired_steps and not in_pairs:
                    builder.assign(dot, _add_pairs(dot, Dot(no_pairs, group, codes[v])))
                else:
                    builder.assign(dot, Dot(dot, group, codes[v]))
        if not in_pairs:
            return dots
        return [_add_pairs(_spread(x, plan.lanes), y) for x, y in zip(starts, dots, strict=True)]

    def _scaled(
        self, total: Scalar, dot: Scalar, factors: Sequence[Scalar], row: Index, block: Index
    ) -> Scalar:
        whole, product = bitcast(dot, F32), self.product
        if self.plan.chunk and self.plan.has_fma:
            term = apply("fma", whole, factors[0], factors[1])
        else:
            term = (whole - MAGIC) * factors[0]
        total = apply("fma", term, self._of_row(product.row_scale, row, block), total)
        if product.offsets:
            total = apply("fma", factors[-1], self._of_row(product.offsets[1], row, block), total)
        return total

    def _prefetch(self, tile: Index, strip: Index, chunk: Index, slot: Index) -> None:
        """Where codes are unpacked, the tiles of a strip fetch the next strip between them."""
        plan = self.plan
        share = (chunk * plan.tiles + tile % plan.tiles) * plan.chunk + slot
        for weights in self.weights:
            if plan.chunk:
                shares = plan.tiles * self.product.blocks
                weights.prefetch_share(self._panel(strip, 0), plan.panels, share, shares)
                continue
            for number in range(plan.panels):
                weights.prefetch_block(self._panel(strip, number), slot)

    def _epilogue(self, sums: Buffer, tile: Index, strip: Index) -> None:
        plan, builder, extent = self.plan, self.builder, self.column.extent
        for row in builder.loop("row", plan.height):
            for number in builder.loop("panel", plan.panels):
                first = row * plan.vectors + number * len(plan.products)
                totals = {
                    product.total: builder.let("sum", self._vector(sums, first + n))
                    for n, product in enumerate(plan.products)
                }
                column = self._panel(strip, number) * plan.lanes + self.lanes.lane
                at = unravel(self._row(tile, row), self.product.dots.rows)
                at |= self.batch | {self.column: column}
                body = substitute(rewrite(plan.nest.body, totals.get), at)
                bounds = () if extent % plan.lanes == 0 else ((column, extent),)
                self.lanes.write(substitute(plan.nest.store, at), body, bounds)


def _moved_back(number: Index, size: int, extent: Index) -> Index:
    """Where a part of an extent starts. A last one that would overhang repeats some results."""
    return number * size if extent % size == 0 else minimum(number * size, extent - size)


def _spread(value: Scalar, lanes: int) -> Scalar:
    return Stack((value,) * lanes)


def _add_pairs(total: Scalar, pairs: Scalar) -> Scalar:
    return Dot(total, _spread(const(1, I16), 2), pairs)
