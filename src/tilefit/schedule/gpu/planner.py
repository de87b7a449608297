"""Ranks the plans for a GPU, and holds each against the target's budgets."""

from __future__ import annotations

import heapq
import math
from collections.abc import Iterator
from dataclasses import replace

from tilefit.schedule.candidates import PLAIN, Candidate, over
from tilefit.schedule.gpu import (
    contraction,
    flash_attention,
    map,
    row,
    streamed_attention,
    transpose,
)
from tilefit.schedule.gpu.cost import Footprint
from tilefit.schedule.gpu.plan import GpuCandidate, GpuPlan, Tier, Variants
from tilefit.schedule.gpu.serial import OrderedPlan, SortPlan
from tilefit.schedule.nest import Nest
from tilefit.targets.gpu import GpuTarget


def _tiers(nest: Nest, target: GpuTarget) -> Iterator[Tier]:
    """Those that come before the plain plan."""
    match nest.family:
        case "map" | "row" if not nest.reductions:
            yield from transpose.tiers(nest, target)
            yield Tier("vectors", map.candidates(nest, target))
        case "map" | "row":
            # A thread can have a reduction to itself where no other needs the result.
            is_private = all(total.free.issuperset(nest.axes) for total in nest.reductions)
            private = map.candidates(nest, target) if is_private else ()
            yield Tier("vectors", [*row.candidates(nest, target), *private])
        case "contraction":
            yield from contraction.tiers(nest, target)
        case "attention":
            yield from flash_attention.tiers(nest, target)
            yield Tier("not staged", streamed_attention.candidates(nest, target))


def _plain(nest: Nest, target: GpuTarget) -> GpuPlan:
    match nest.family:
        case "map" | "row" if nest.reductions:
            return row.plain(nest, target)
        case "map" | "row" | "contraction":
            return map.plain(nest, target)
        case "attention":
            return streamed_attention.plain(nest, target)
        case "ordered":
            return OrderedPlan(nest, target)
        case "sort":
            return SortPlan(nest, target)


def _best_first(tier: Tier, target: GpuTarget) -> Iterator[GpuCandidate]:
    """By cycles, then by footprint, and then as they were offered."""
    groups = [each if isinstance(each, Variants) else Variants(0, [each]) for each in tier.plans]
    heap: list[tuple[int, Footprint, int, int, GpuPlan]] = []

    def below(bound: float) -> Iterator[GpuCandidate]:
        while heap and heap[0][0] < bound:
            cycles, footprint, *_, plan = heapq.heappop(heap)
            yield Candidate(plan, tier.name, cycles, footprint.excess(target))

    for number, group in sorted(enumerate(groups), key=lambda item: item[1].least_cycles):
        yield from below(group.least_cycles)
        for position, plan in enumerate(group.plans):
            heapq.heappush(heap, (plan.cycles(), plan.footprint, number, position, plan))
    yield from below(math.inf)


def ranked(nest: Nest, target: GpuTarget) -> Iterator[GpuCandidate]:
    """Best first, fitting or not. The last is a plain one, with no shared memory and few registers.

    Registers are only guessed here, so the caller takes a later plan if the binary is over.
    """
    for tier in _tiers(nest, target):
        yield from _best_first(tier, target)
    plain = _plain(nest, target)
    yield Candidate(plain, PLAIN, plain.cycles())


def withheld(nest: Nest, target: GpuTarget, chip: GpuTarget) -> Iterator[GpuCandidate]:
    """The chip's best plans, if `ranked` leaves them out for their threads or subgroups."""
    if target.thread_limit >= chip.thread_limit and target.subgroup >= chip.subgroup:
        return
    for each in ranked(nest, chip):
        plan = each.plan
        excess = plan.footprint.excess(target) + over("subgroup", plan.subgroup, target.subgroup)
        if plan.threads > target.thread_limit or plan.subgroup > target.subgroup:
            yield replace(each, excess=excess)
        if not each.excess:
            return  # the chip's own choice
