"""Offers the plans that fit a target's budget, best first."""

from __future__ import annotations

from collections.abc import Iterator

from tilefit.schedule.cpu import attention, contraction_tiles, map, ordered, row, sort
from tilefit.schedule.cpu.plan import CpuPlan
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


def plans(nest: Nest, target: CpuTarget) -> Iterator[CpuPlan]:
    """The last plan is always a plain one, which needs no scratch and little stack.

    Only the binary can tell a plan's stack frame, so the caller takes the next if that is over.
    """
    for plan in _FAMILIES[nest.family](nest, target):
        if plan.scratch_bytes <= target.scratch_limit:
            yield plan
