"""Ranks the plans for a CPU, and holds each against the target's budgets."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from typing import NamedTuple

from tilefit.schedule.cpu import (
    attention,
    band,
    block_tiles,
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
from tilefit.schedule.scaled_sums import hoist_scale
from tilefit.targets.cpu import CpuTarget

_FAR_BEHIND = 1.6  # times the cycles of the best


class _Family(NamedTuple):
    candidates: Callable[[Nest, CpuTarget], Iterable[CpuCandidate]]  # best first
    # Further plans for the tuner. The cost model cannot tell them apart.
    variants: Callable[[Nest, CpuTarget], Iterable[CpuCandidate]] = lambda nest, target: ()
    specialize: Callable[[Nest], list[Nest]] = lambda nest: [nest]


_FAMILIES = {
    "map": _Family(map.candidates, map.variants),
    "row": _Family(row.candidates, row.variants),
    "contraction": _Family(
        contraction_tiles.candidates, contraction_tiles.variants, contraction_tiles.specialize
    ),
    "block_contraction": _Family(
        block_tiles.candidates, block_tiles.variants, block_tiles.specialize
    ),
    "band": _Family(band.candidates, band.variants),
    "attention": _Family(attention.candidates, attention.variants),
    "ordered": _Family(ordered.candidates),
    "sort": _Family(sort.candidates),
    "compaction": _Family(compaction.candidates),
    "suppression": _Family(suppression.candidates),
}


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
        return _FAMILIES[nest.family].specialize(nest)

    def ranked(self, nest: Nest) -> Iterator[CpuCandidate]:
        return self._budgeted(_FAMILIES[nest.family].candidates(hoist_scale(nest), self.target))

    def beyond_limits(self, nest: Nest) -> Iterator[CpuCandidate]:
        return iter(())

    def search_space(self, nest: Nest) -> Iterator[CpuCandidate]:
        family, own, nest = _FAMILIES[nest.family], self.target.l2_bytes, hoist_scale(nest)
        for size in dict.fromkeys([own, self.other_l2_bytes or own]):
            target = replace(self.target, l2_bytes=size)
            both = round_robin(family.candidates(nest, target), family.variants(nest, target))
            yield from self._budgeted(both)

    def tuning_candidates(self, nest: Nest) -> Iterator[CpuCandidate]:
        best = next(each for each in self.ranked(nest) if not each.excess)
        for each in self.search_space(nest):
            if each.tier != PLAIN and (each.cycles or 0) <= _FAR_BEHIND * (best.cycles or 0):
                yield each
