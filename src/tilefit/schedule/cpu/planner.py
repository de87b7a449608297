"""Ranks the plans for a CPU, and holds each against the target's budgets."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace

from tilefit.schedule.cpu import (
    attention,
    compaction,
    contraction_tiles,
    map,
    ordered,
    row,
    sort,
    suppression,
)
from tilefit.schedule.cpu.plan import CpuCandidate
from tilefit.schedule.nest import Nest
from tilefit.schedule.plan import PLAIN, over, round_robin
from tilefit.targets.cpu import CpuTarget

_FAMILIES = {
    "map": map.candidates,
    "row": row.candidates,
    "contraction": contraction_tiles.candidates,
    "attention": attention.candidates,
    "ordered": ordered.candidates,
    "sort": sort.candidates,
    "compaction": compaction.candidates,
    "suppression": suppression.candidates,
}
_VARIANTS = {
    "map": map.variants,
    "row": row.variants,
    "contraction": contraction_tiles.variants,
    "attention": attention.variants,
}
_FAR_BEHIND = 1.6  # times the cycles of the best


def _all(nest: Nest, target: CpuTarget) -> Iterator[CpuCandidate]:
    """Variants differ in what the cost model cannot tell apart, so only measuring picks one."""
    variants = _VARIANTS[nest.family](nest, target) if nest.family in _VARIANTS else ()
    return round_robin(_FAMILIES[nest.family](nest, target), variants)


@dataclass(frozen=True)
class CpuPlanner:
    """A `Planner`."""

    target: CpuTarget
    other_l2_bytes: int | None = None

    @property
    def chip(self) -> CpuTarget:
        return self.target  # the stack is its only limit, and no plan is ranked by that

    def _budgeted(self, candidates: Iterable[CpuCandidate]) -> Iterator[CpuCandidate]:
        for each in candidates:
            excess = over("scratch", each.plan.scratch_bytes, self.target.scratch_limit)
            yield replace(each, excess=each.excess + excess) if excess else each

    def specialize(self, nest: Nest) -> list[Nest]:
        return contraction_tiles.specialize(nest) if nest.family == "contraction" else [nest]

    def ranked(self, nest: Nest) -> Iterator[CpuCandidate]:
        return self._budgeted(_FAMILIES[nest.family](nest, self.target))

    def beyond_limits(self, nest: Nest) -> Iterator[CpuCandidate]:
        return iter(())

    def search_space(self, nest: Nest) -> Iterator[CpuCandidate]:
        own = self.target.l2_bytes
        for size in dict.fromkeys([own, self.other_l2_bytes or own]):
            yield from self._budgeted(_all(nest, replace(self.target, l2_bytes=size)))

    def tuning_candidates(self, nest: Nest) -> Iterator[CpuCandidate]:
        best = next(each for each in self.ranked(nest) if not each.excess)
        for each in self.search_space(nest):
            if each.tier != PLAIN and (each.cycles or 0) <= _FAR_BEHIND * (best.cycles or 0):
                yield each
