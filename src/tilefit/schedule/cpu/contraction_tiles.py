"""Chooses the tiles and blocks of a contraction."""

from __future__ import annotations

from collections import deque
from collections.abc import Iterable, Iterator
from dataclasses import replace

from tilefit.ir.address import volume
from tilefit.ir.evaluation import estimate
from tilefit.ir.guard import guards
from tilefit.ir.index import ceildiv
from tilefit.ir.patterns.contraction import packed_contraction
from tilefit.ir.patterns.conv3x3 import match_conv3x3
from tilefit.ir.rounding import ceil_div, even_part, round_up
from tilefit.ir.term import substitute
from tilefit.schedule.cpu import cost, winograd_tiles
from tilefit.schedule.cpu.contraction import ContractionPlan
from tilefit.schedule.cpu.map import plain_plan
from tilefit.schedule.cpu.operands import Factors
from tilefit.schedule.cpu.plan import CpuCandidate
from tilefit.schedule.cpu.vector_loop import op_cycles
from tilefit.schedule.cpu.winograd import WinogradPlan
from tilefit.schedule.nest import Nest
from tilefit.schedule.plan import PLAIN, Candidate, round_robin
from tilefit.targets.cpu import CpuTarget

_MOST_STAGED_DEPTH = 512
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
    rows = packed_contraction(nest.body, nest.axes).rows
    both = None if nest.has_taps or nest.allows_winograd else guards(volume(rows), 1)
    if both is None:
        return [nest]
    first = dict.fromkeys(rows, 0)
    store, body = substitute(nest.store, first), substitute(nest.body, first)
    axes = tuple(axis for axis in nest.axes if axis not in rows)
    one = replace(nest, axes=axes, store=store, body=body, guard=both[1])
    return [replace(nest, guard=both[0]), one]


class _Direct:
    """Makes the plans of the direct method."""

    def __init__(self, nest: Nest, target: CpuTarget) -> None:
        self.steps, self.factors = Factors.of(nest)
        found = self.factors.found
        assert nest.panel is not None
        self.width, self.lanes = nest.panel, target.lanes(found.total.dtype)
        self.vectors, self.sizes = self.width // self.lanes, cost.Sizes.of(found)
        if self.factors.is_decoded:
            self.sizes = replace(self.sizes, decoding=(1 + op_cycles(found.rhs)) / self.lanes)
        self.target = cost.for_groups(target, self.factors.group)
        self.span = 1
        if nest.most_rows == 1 and not self.factors.is_decoded:  # its panels were cut for many
            self.span = cost.panels_for_one_row(
                self.vectors, ceil_div(self.sizes.columns, self.width)
            )
        self.depth = cost.depth_block(self.sizes, self.width, target)
        if self.factors.direct is None:
            self.depth = min(self.depth, _MOST_STAGED_DEPTH)

    def _panel_cycles(self, height: int) -> float:
        return cost.panel_cycles(self.sizes, height, self.vectors) * self.sizes.batch

    def cycles(self, height: int) -> float:
        return self._panel_cycles(height) * ceil_div(self.sizes.columns, self.width)

    def _segments(self, depth: int) -> tuple[int, int]:
        *taps, inner = self.factors.found.total.axes
        segment = depth
        if isinstance(inner.extent, int):
            segment = even_part(inner.extent, depth)
            segment = segment if segment == inner.extent else round_up(segment, self.lanes)
        count = max(estimate(volume(taps) * ceildiv(inner.extent, segment)), 1)
        return segment, even_part(count, max(depth // segment, 1))

    def plan(self, height: int, depth: int) -> ContractionPlan:
        sizes, width, (segment, segments) = self.sizes, self.width, self._segments(depth)
        work = self._panel_cycles(height) * sizes.columns / width
        span = self.span
        tiles, across = cost.task_shape(
            sizes, height, span * width, segment * segments, work, self.target
        )
        prefetch = sizes.depth * sizes.columns * sizes.element_bytes > self.target.l2_bytes // 4
        blocks = segment, segments, tiles, across * span
        return ContractionPlan(
            self.steps, self.factors, self.lanes, height, width, *blocks, prefetch, span
        )

    def resized(self, plan: ContractionPlan, down: float, across: float) -> ContractionPlan:
        """With so many times the tiles and the panels in a task."""
        rows = max(sizes.rows for sizes in self.sizes.likely())
        tall = even_part(ceil_div(rows, plan.height), max(int(plan.tiles * down), 1))
        wide = even_part(
            ceil_div(self.sizes.columns, self.width), max(int(plan.panels * across), 1)
        )
        return replace(plan, tiles=tall, panels=round_up(wide, plan.span))

    def candidate(self, plan: ContractionPlan) -> CpuCandidate:
        excess = cost.register_excess(plan.height, self.vectors * plan.span, self.target)
        return Candidate(plan, _TIER, self.cycles(plan.height), excess)


def _winograd(nest: Nest, direct: _Direct, target: CpuTarget) -> Iterator[CpuCandidate]:
    if nest.allows_winograd and (window := match_conv3x3(direct.factors.found)):
        for cycles, plan in winograd_tiles.ranked(nest, window, target):
            yield Candidate(plan, _TIER, cycles)


def _best_of_each_size(ranked: Iterable[CpuCandidate], target: CpuTarget) -> Iterator[CpuCandidate]:
    """The others have much the same stack frame, so they would fare no better."""
    settled: set[int] = set()
    for each in ranked:
        assert isinstance(each.plan, WinogradPlan)
        if (size := each.plan.filters[0].size) not in settled:
            yield each
            if each.plan.scratch_bytes <= target.scratch_limit:
                settled.add(size)


def candidates(nest: Nest, target: CpuTarget) -> Iterator[CpuCandidate]:
    direct = _Direct(nest, target)
    winograd = deque(_best_of_each_size(_winograd(nest, direct, target), target))
    for height in sorted(cost.HEIGHTS, key=direct.cycles):
        while winograd and (winograd[0].cycles or 0) < direct.cycles(height):
            yield winograd.popleft()
        yield direct.candidate(direct.plan(height, direct.depth))
    yield Candidate(plain_plan(nest), PLAIN)


def variants(nest: Nest, target: CpuTarget) -> Iterator[CpuCandidate]:
    """Other blocks of depth, other shapes of a task, and all of Winograd's plans."""
    direct = _Direct(nest, target)
    heights = sorted(cost.fitting_heights(direct.vectors, direct.target), key=direct.cycles)[:2]
    whole = min(direct.depth, direct.sizes.depth)
    shorter = (round_up(max(whole // parts, 1), 2 * direct.lanes) for parts in (2, 4))
    depths = [direct.depth, *shorter, 2 * direct.depth]
    plans = [direct.plan(height, depth) for height in heights for depth in depths]
    resized = (direct.resized(plan, *scales) for plan in plans for scales in _TASK_SCALES)
    winograd = _winograd(nest, direct, target)
    return round_robin(winograd, map(direct.candidate, plans), map(direct.candidate, resized))
