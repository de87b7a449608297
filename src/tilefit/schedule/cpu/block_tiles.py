"""Chooses the tiles and tasks of a block contraction."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

from tilefit.ir.address import points, volume
from tilefit.ir.dtypes import F32, I8, I16, U8
from tilefit.ir.guard import fewest
from tilefit.ir.patterns.block_contraction import block_contractions
from tilefit.ir.rounding import ceil_div, even_part
from tilefit.ir.value_range import value_range
from tilefit.schedule.cpu import cost
from tilefit.schedule.cpu.block_contraction import BlockPlan
from tilefit.schedule.cpu.plan import CpuCandidate
from tilefit.schedule.nest import Nest
from tilefit.schedule.plan import PLAIN, Candidate
from tilefit.targets.cpu import CpuTarget

_FEW_ROWS = 7  # up to here, unpacking the codes again for each pair of rows hides behind memory
_UNPACKED_BYTES = 28 << 10  # most of the first cache
_TASK_WEIGHTS = 32 << 10
_TASK_ROWS = 48, 256  # fewer would spend their time on unpacking, and more would share out badly
_SPARE_REGISTERS = 3


def specialize(nest: Nest) -> list[Nest]:
    return nest.by_rows(1, _FEW_ROWS)


class _Plans:
    def __init__(self, nest: Nest, target: CpuTarget) -> None:
        self.nest, self.target, self.lanes = nest, target, target.lanes(F32)
        self.products = tuple(block_contractions(nest.body, nest.axes))
        self.product = self.products[0]
        self.rows = volume(self.product.dots.rows)
        self.fewest_rows = max(fewest(self.rows), nest.guard.least if nest.guard else 1)
        self.panels = ceil_div(points(self.product.dots.columns), self.lanes)
        # Of one block of a row or a column, with its factors.
        self.block_bytes = self.product.size * self.product.code.dtype.size + 12

    def _paired_steps(self) -> int:
        if self.target.dot != (I16, I16) or self.product.code.dtype is not U8:
            return 0
        largest = max(value_range(product.code)[1] for product in self.products)
        return int(I16.highest // (2 * I8.highest * largest))

    def streaming(self, height: int, panels: int) -> BlockPlan:
        vectors = panels * len(self.products)
        product, registers = self.product, self.target.vector_registers
        rows = self.target.l2_bytes // 2 // (product.blocks * self.block_bytes)
        tiles = ceil_div(min(max(rows, _TASK_ROWS[0]), _TASK_ROWS[1]), height)
        if isinstance(self.rows, int):
            tiles = even_part(ceil_div(self.rows, height), tiles)
        return BlockPlan(
            self.nest,
            self.products,
            self.lanes,
            height,
            panels,
            tiles,
            strips=ceil_div(_TASK_WEIGHTS, vectors * self.lanes * product.blocks * product.size),
            chunk=0,
            unroll=8,  # so that each field's shift is a constant
            keeps_sums=(2 * height + 1) * vectors + _SPARE_REGISTERS <= registers,
            paired_steps=self._paired_steps(),
            has_fma=self.target.has_fma,
        )

    def unpacking(self, height: int, panels: int, cache: int = _UNPACKED_BYTES) -> BlockPlan:
        plan = self.streaming(height, min(panels, self.panels))
        chunk = max(cache // (plan.vectors * self.lanes * self.block_bytes), 1)
        # LLVM would reorder a longer run of steps until it spills, unless each is one instruction.
        unroll = 8 if plan.keeps_sums and self.target.dot != (I16, I16) else 2
        return replace(plan, strips=1, chunk=even_part(self.product.blocks, chunk), unroll=unroll)

    def tiles(self) -> list[tuple[int, int]]:
        """For many rows, best first."""
        if self.fewest_rows <= _FEW_ROWS:
            return []
        shapes = [(4, 2), (6, 2)] if self.target.dot == (I16, I16) else [(6, 2), (5, 2)]
        if self.target.vector_registers >= 32:
            shapes = [(4, 3), (3, 4), (6, 2), (6, 4)]
        count = len(self.products)
        return [(height, vectors // count) for height, vectors in shapes if vectors % count == 0]

    def streams(self) -> list[tuple[int, int]]:
        """For few rows, best first."""
        height = min(self.fewest_rows, 2)
        most = self.target.vector_registers // (3 * height)
        counts = cost.stream_counts(self.panels, len(self.products), most)
        return [(height, count) for count in counts]


def candidates(nest: Nest, target: CpuTarget) -> Iterator[CpuCandidate]:
    plans = _Plans(nest, target)
    for tile in plans.tiles()[:1]:
        yield Candidate(plans.unpacking(*tile), "unpacked codes")
    yield Candidate(plans.streaming(*plans.streams()[0]), "streams")
    yield Candidate(replace(plans.streaming(1, 1), is_plain=True), PLAIN)


def variants(nest: Nest, target: CpuTarget) -> Iterator[CpuCandidate]:
    plans = _Plans(nest, target)
    for cache in (_UNPACKED_BYTES, _UNPACKED_BYTES * 3 // 2, _UNPACKED_BYTES // 2):
        for tile in plans.tiles():
            yield Candidate(plans.unpacking(*tile, cache), "unpacked codes")
    for tile in [] if plans.tiles() else plans.streams():
        yield Candidate(plans.streaming(*tile), "streams")
