"""Chooses the tiles and blocks of a contraction."""

from __future__ import annotations

import itertools
from collections import deque
from collections.abc import Iterable, Iterator
from dataclasses import replace

from tilefit.ir.address import volume
from tilefit.ir.evaluation import estimate
from tilefit.ir.guard import is_often_one
from tilefit.ir.index import at_most, ceildiv
from tilefit.ir.patterns.contraction import packed_contraction
from tilefit.ir.patterns.conv3x3 import match_conv3x3
from tilefit.ir.rounding import ceil_div, even_part, round_up
from tilefit.schedule.cpu import cost, winograd_tiles
from tilefit.schedule.cpu.contraction import ContractionPlan
from tilefit.schedule.cpu.cost import op_cycles
from tilefit.schedule.cpu.map import plain_plan
from tilefit.schedule.cpu.operands import Operands
from tilefit.schedule.cpu.plan import CpuCandidate
from tilefit.schedule.cpu.winograd import WinogradPlan
from tilefit.schedule.nest import Nest
from tilefit.schedule.plan import PLAIN, Candidate, round_robin
from tilefit.targets.cpu import CpuTarget

_MOST_STAGED_K = 512
_TIER = "register tiles"
_TASK_SCALES = (
    (2, 1),
    (1 / 2, 1),
    (1, 2),
    (1, 1 / 2),
    (4, 1 / 4),
    (1 / 4, 4),
    (2, 2),
    (1 / 2, 1 / 2),
)


def specialize(nest: Nest) -> list[Nest]:
    """One row, as when a model decodes, becomes a nest without rows."""
    if nest.has_taps or nest.allows_winograd:
        return [nest]
    rows = volume(packed_contraction(nest.body, nest.axes).rows)
    return nest.by_rows(1) if is_often_one(rows) else [nest]


class _DirectPlans:
    """Makes the plans that multiply directly, without Winograd's method."""

    def __init__(self, nest: Nest, target: CpuTarget) -> None:
        self.nest, self.operands = Operands.of(nest)
        contraction = self.operands.contraction
        assert nest.panel is not None
        self.width, self.lanes = nest.panel, target.lanes(contraction.total.dtype)
        self.lanes //= 2 if self.operands.has_float_pairs else 1
        self.vectors, self.sizes = self.width // self.lanes, cost.Sizes.of(contraction)
        if self.operands.is_decoded:
            self.sizes = replace(self.sizes, decoding=(1 + op_cycles(contraction.rhs)) / self.lanes)
        self.target = (
            target
            if self.operands.has_float_pairs
            else cost.for_groups(target, self.operands.group)
        )
        weight_bytes = self.sizes.k * self.sizes.columns * self.sizes.element_bytes
        self.is_large = weight_bytes > target.l2_bytes // 4
        # Other kernels push smaller weights out of the cache too. Several tiles can hide that.
        is_hidden = weight_bytes > target.l2_bytes // 64 and self.sizes.rows > 2 * cost.HEIGHTS[-1]
        self.prefetch = self.is_large or is_hidden
        self.spans = self._spans() if volume(contraction.rows) == 1 else [1]
        self.k_block = cost.k_block(self.sizes, self.width, target)
        if self.operands.direct is None:
            self.k_block = min(self.k_block, _MOST_STAGED_K)
        is_plain = self.operands.direct is not None and not self.operands.is_decoded
        self.streams_weights = self.is_large and is_plain and volume(contraction.rows) != 1
        is_few = self.streams_weights and at_most(volume(contraction.rows), cost.FEW_ROWS)
        self.short_block = cost.short_k_block(self.sizes, self.width)
        self.best_block = self.short_block if is_few else self.k_block

    def _spans(self) -> list[int]:
        """How many panels a tile of one row might take, best first."""
        panels = ceil_div(self.sizes.columns, self.width)
        in_cache = cost.panels_for_one_row(self.vectors, panels)
        # Each vector of weights is used at once, so only the sums and any decoding need registers.
        most = (self.target.vector_registers - 2) // (self.vectors + self.operands.is_decoded)
        streams = cost.stream_counts(panels, 1, most) if self.is_large else []
        return list(dict.fromkeys([*streams[:1], in_cache, 1]))

    def _panel_cycles(self, height: int) -> float:
        return cost.panel_cycles(self.sizes, height, self.vectors) * self.sizes.batch

    def cycles(self, height: int) -> float:
        return self._panel_cycles(height) * ceil_div(self.sizes.columns, self.width)

    def _segments(self, k_block: int) -> tuple[int, int]:
        *taps, inner = self.operands.contraction.k_axes
        segment = k_block
        if isinstance(inner.extent, int):
            segment = even_part(inner.extent, k_block)
            segment = segment if segment == inner.extent else round_up(segment, self.lanes)
        count = max(estimate(volume(taps) * ceildiv(inner.extent, segment)), 1)
        return segment, even_part(count, max(k_block // segment, 1))

    def plan(self, height: int, k_block: int, span: int) -> ContractionPlan:
        sizes, width, (segment, segments) = self.sizes, self.width, self._segments(k_block)
        work = self._panel_cycles(height) * sizes.columns / width
        tiles, across = cost.task_shape(
            sizes, height, span * width, segment * segments, work, self.target
        )
        blocks = segment, segments, tiles, across * span
        may_shorten = self.streams_weights and sizes.rows_vary and k_block > self.short_block
        short = self._segments(self.short_block) if may_shorten else None
        return ContractionPlan(
            self.nest, self.operands, self.lanes, height, width, *blocks, self.prefetch, span, short
        )

    def resized(self, plan: ContractionPlan, down: float, across: float) -> ContractionPlan:
        """The plan with a task's tiles scaled by `down`, and its panels by `across`."""
        rows = max(sizes.rows for sizes in self.sizes.likely())
        tall = even_part(ceil_div(rows, plan.height), max(int(plan.tiles * down), 1))
        wide = even_part(
            ceil_div(self.sizes.columns, self.width), max(int(plan.panels * across), 1)
        )
        return replace(plan, tiles=tall, panels=round_up(wide, plan.span))

    def candidate(self, plan: ContractionPlan) -> CpuCandidate:
        excess = cost.register_excess(plan.height, self.vectors, self.target)
        return Candidate(plan, _TIER, self.cycles(plan.height), excess)


def _winograd(nest: Nest, direct: _DirectPlans, target: CpuTarget) -> Iterator[CpuCandidate]:
    if nest.allows_winograd and (conv := match_conv3x3(direct.operands.contraction)):
        for cycles, plan in winograd_tiles.ranked(nest, conv, target):
            yield Candidate(plan, _TIER, cycles)


def _best_of_each_size(ranked: Iterable[CpuCandidate], target: CpuTarget) -> Iterator[CpuCandidate]:
    """Stops at the first that fits, for each patch size. Later ones need as much stack."""
    settled: set[int] = set()
    for each in ranked:
        assert isinstance(each.plan, WinogradPlan)
        if (size := each.plan.patch_size) not in settled:
            yield each
            if each.plan.scratch_bytes <= target.scratch_limit:
                settled.add(size)


def candidates(nest: Nest, target: CpuTarget) -> Iterator[CpuCandidate]:
    direct = _DirectPlans(nest, target)
    winograd = deque(_best_of_each_size(_winograd(nest, direct, target), target))
    for height in sorted(cost.HEIGHTS, key=direct.cycles):
        while winograd and (winograd[0].cycles or 0) < direct.cycles(height):
            yield winograd.popleft()
        yield direct.candidate(direct.plan(height, direct.best_block, direct.spans[0]))
    yield Candidate(plain_plan(nest), PLAIN)


def single_task(nest: Nest, target: CpuTarget) -> ContractionPlan:
    """The best direct plan for a product that is part of another kernel's task."""
    direct = _DirectPlans(nest, target)
    height = min(cost.fitting_heights(direct.vectors, direct.target), key=direct.cycles)
    tiles, panels = (
        ceil_div(direct.sizes.rows, height),
        ceil_div(direct.sizes.columns, direct.width),
    )
    plan = direct.plan(height, direct.k_block, 1)
    return replace(plan, tiles=tiles, panels=panels)


def variants(nest: Nest, target: CpuTarget) -> Iterator[CpuCandidate]:
    """Other blocks of K, other shapes of a task, and all of Winograd's plans."""
    direct = _DirectPlans(nest, target)
    heights = sorted(cost.fitting_heights(direct.vectors, direct.target), key=direct.cycles)[:2]
    whole = min(direct.k_block, direct.sizes.k)
    shorter = (round_up(max(whole // parts, 1), 2 * direct.lanes) for parts in (2, 4))
    k_blocks = dict.fromkeys([direct.best_block, direct.k_block, *shorter, 2 * direct.k_block])
    plans = [direct.plan(*choice) for choice in itertools.product(heights, k_blocks, direct.spans)]
    resized = (direct.resized(plan, *scales) for plan in plans for scales in _TASK_SCALES)
    winograd = _winograd(nest, direct, target)
    return round_robin(winograd, map(direct.candidate, plans), map(direct.candidate, resized))
