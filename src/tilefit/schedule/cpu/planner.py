"""Ranks the plans for a CPU, and holds each against the target's budgets."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from dataclasses import replace

from tilefit.schedule.candidates import over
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


def _budgeted(candidates: Iterable[CpuCandidate], target: CpuTarget) -> Iterator[CpuCandidate]:
    for each in candidates:
        excess = over("scratch", each.plan.scratch_bytes, target.scratch_limit)
        yield replace(each, excess=each.excess + excess) if excess else each


def ranked(nest: Nest, target: CpuTarget) -> Iterator[CpuCandidate]:
    """Best first, fitting or not. The last is a plain one, with next to no scratch or stack.

    Only the binary can tell a plan's stack frame, so the caller takes the next if that is over.
    """
    return _budgeted(_FAMILIES[nest.family](nest, target), target)
