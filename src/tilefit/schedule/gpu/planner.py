"""Offers the plans that fit a GPU's budgets, best first."""

from __future__ import annotations

import heapq
from collections.abc import Iterable, Iterator

from tilefit.schedule.gpu import (
    contraction,
    flash_attention,
    map,
    row,
    streamed_attention,
    transpose,
)
from tilefit.schedule.gpu.cost import Footprint
from tilefit.schedule.gpu.plan import GpuPlan, Variants
from tilefit.schedule.gpu.serial import OrderedPlan, SortPlan
from tilefit.schedule.nest import Nest
from tilefit.targets.gpu import GpuTarget


def _tiers(nest: Nest, target: GpuTarget) -> Iterator[Iterable[GpuPlan | Variants]]:
    """Any plan of one tier comes before those of the next. The last is the plain one, alone."""
    match nest.family:
        case "map" | "row" if not nest.reductions:
            yield transpose.candidates(nest, target)
            yield map.candidates(nest, target)
            yield [map.plain(nest, target)]
        case "map" | "row":
            # A thread can have a reduction to itself where no other needs the result.
            is_private = all(total.free.issuperset(nest.axes) for total in nest.reductions)
            yield [
                *row.candidates(nest, target),
                *(map.candidates(nest, target) if is_private else ()),
            ]
            yield [row.plain(nest, target)]
        case "contraction":
            yield from contraction.tiers(nest, target)
            yield [map.plain(nest, target)]
        case "attention":
            yield from flash_attention.tiers(nest, target)
            yield streamed_attention.candidates(nest, target)
            yield [streamed_attention.plain(nest, target)]
        case "ordered":
            yield [OrderedPlan(nest, target)]
        case "sort":
            yield [SortPlan(nest, target)]


def _best_first(tier: Iterable[GpuPlan | Variants], target: GpuTarget) -> Iterator[GpuPlan]:
    """By cycles, then by footprint, and then as they were offered."""
    groups = [each if isinstance(each, Variants) else Variants(0, [each]) for each in tier]
    ranked: list[tuple[int, Footprint, int, int, GpuPlan]] = []
    for number, group in sorted(enumerate(groups), key=lambda item: item[1].least_cycles):
        while ranked and ranked[0][0] < group.least_cycles:
            yield heapq.heappop(ranked)[-1]
        for position, plan in enumerate(group.plans):
            if plan.footprint.fits(target):
                heapq.heappush(ranked, (plan.cycles(), plan.footprint, number, position, plan))
    yield from (entry[-1] for entry in sorted(ranked))


def plans(nest: Nest, target: GpuTarget) -> Iterator[GpuPlan]:
    """The last plan is always a plain one, which needs no shared memory and few registers.

    Registers are only guessed here, so the caller takes a later plan if the binary is over.
    """
    *tiers, plain = _tiers(nest, target)
    for tier in tiers:
        yield from _best_first(tier, target)
    yield from (plan for plan in plain if isinstance(plan, GpuPlan))
