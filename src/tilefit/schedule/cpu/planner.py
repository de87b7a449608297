"""Ranks the plans for a CPU, and holds each against the target's budgets."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from dataclasses import replace

from tilefit.schedule.candidates import PLAIN, in_turn, over
from tilefit.schedule.cpu import attention, contraction_tiles, map, ordered, row, sort
from tilefit.schedule.cpu.plan import CpuCandidate
from tilefit.schedule.nest import Nest
from tilefit.targets.cpu import CpuTarget

_FAMILIES = {
    "map": map.candidates,
    "row": row.candidates,
    "contraction": contraction_tiles.candidates,
    "attention": attention.candidates,
    "ordered": ordered.candidates,
    "sort": sort.candidates,
}
_VARIANTS = {
    "map": map.variants,
    "row": row.variants,
    "contraction": contraction_tiles.variants,
    "attention": attention.variants,
}
_FAR_BEHIND = 1.6  # times the cycles of the best


def _budgeted(candidates: Iterable[CpuCandidate], target: CpuTarget) -> Iterator[CpuCandidate]:
    for each in candidates:
        excess = over("scratch", each.plan.scratch_bytes, target.scratch_limit)
        yield replace(each, excess=each.excess + excess) if excess else each


def ranked(nest: Nest, target: CpuTarget) -> Iterator[CpuCandidate]:
    """Best first, fitting or not. The last is a plain one, with next to no scratch or stack.

    Only the binary can tell a plan's stack frame, so the caller takes the next if that is over.
    """
    return _budgeted(_FAMILIES[nest.family](nest, target), target)


def _all(nest: Nest, target: CpuTarget) -> Iterator[CpuCandidate]:
    """Variants differ in what the cost model cannot tell apart, so only measuring picks one."""
    variants = _VARIANTS[nest.family](nest, target) if nest.family in _VARIANTS else ()
    return in_turn(_FAMILIES[nest.family](nest, target), variants)


def offered(nest: Nest, target: CpuTarget, l2_bytes: int | None) -> Iterator[CpuCandidate]:
    """Every plan that a file may name which was tuned with such a cache, fitting or not."""
    for size in dict.fromkeys([target.l2_bytes, l2_bytes or target.l2_bytes]):
        yield from _budgeted(_all(nest, replace(target, l2_bytes=size)), target)


def rivals(nest: Nest, target: CpuTarget) -> Iterator[CpuCandidate]:
    """The plans that are worth measuring."""
    best = next(each for each in ranked(nest, target) if not each.excess)
    for each in offered(nest, target, None):
        if each.tier != PLAIN and (each.cycles or 0) <= _FAR_BEHIND * (best.cycles or 0):
            yield each
