"""Ranks Winograd's patch sizes and blocks by a count of cycles."""

from __future__ import annotations

import math
from collections.abc import Iterator
from itertools import product
from operator import itemgetter

from tilefit.ir.address import points
from tilefit.ir.dtypes import F32
from tilefit.ir.evaluation import estimate
from tilefit.ir.index import Axis, Index, ceildiv
from tilefit.ir.patterns.conv3x3 import TAPS, Conv3x3
from tilefit.ir.rounding import ceil_div
from tilefit.schedule.cpu import cost
from tilefit.schedule.cpu.winograd import WinogradPlan
from tilefit.schedule.cpu.winograd_transforms import F2, F4, Transform
from tilefit.schedule.nest import Nest
from tilefit.targets.cpu import CpuTarget

# Measured cycles for one vector of one product. Most of each is waiting for the outer caches.
_WEIGHT_CYCLES = 5
_INPUT_CYCLES = 8
_SUM_CYCLES = 6
_TASK_PATCHES = (12, 24, 48, 72, 96)
_FEW_PATCHES = 32
_MANY_COLUMNS = 256
_WORTH_THE_ERROR = 0.9  # of the direct method's time


def _transforms(conv: Conv3x3, base: Transform) -> tuple[Transform, Transform]:
    """An image that was upsampled repeats its pixels, which makes some products zero."""

    def along(axis: int) -> Transform:
        patch = Axis("patch", ceildiv(conv.outputs[axis].extent, base.size))
        at, pixels = list[Index](conv.inputs), []
        for n in range(base.size + TAPS - 1):
            at[axis] = patch * base.size + n
            pixels.append(conv.pixel({}, *at))
        return base.without_zero_products(pixels)

    return along(0), along(1)


def _patch_count(conv: Conv3x3, size: int) -> int:
    counts = (ceil_div(estimate(step.extent), size) for step in conv.outputs)
    return max(points(conv.other_rows) * math.prod(counts), 1)


def _cycles(plan: WinogradPlan, sizes: cost.Sizes) -> float:
    count, vectors = _patch_count(plan.conv, plan.patch_size), plan.width // plan.lanes
    panels, channels = ceil_div(sizes.columns, plan.width), estimate(plan.conv.channel.extent)
    down, across = ceil_div(count, plan.patches), ceil_div(panels, plan.panels)
    tile = cost.tile_cycles(plan.height, vectors, ceil_div(channels, plan.blocks)) * plan.blocks
    for_a_panel = (
        ceil_div(count, plan.height) * tile
        + down * channels * vectors * _WEIGHT_CYCLES
        + count * vectors * _SUM_CYCLES
    )
    inputs = across * count * ceil_div(channels, plan.lanes) * _INPUT_CYCLES
    work = sizes.batch * plan.products * (panels * for_a_panel + inputs)
    # Many channels come with small images, whose patches may all fit in one task.
    may_be_small = sizes.rows_vary and sizes.columns >= _MANY_COLUMNS
    return work * cost.imbalance(sizes.batch * (1 if may_be_small else down) * across)


def _plans(nest: Nest, conv: Conv3x3, width: int, target: CpuTarget) -> Iterator[WinogradPlan]:
    lanes, channels = target.lanes(F32), estimate(conv.channel.extent)
    panels = ceil_div(points(conv.contraction.columns), width)
    heights = cost.fitting_heights(width // lanes, target)
    for base in (F4, F2):
        transforms, count = _transforms(conv, base), _patch_count(conv, base.size)
        # With few patches the weights' transform counts most, and a short block keeps it in cache.
        most = target.l2_bytes // (64 if count < _FEW_PATCHES else 32) // (width * F32.size)
        blocks = ceil_div(channels, max(most, lanes))
        block = ceil_div(channels, blocks * lanes) * lanes
        for height, patches, parts in product(heights[-3:], _TASK_PATCHES, (1, 2, 4, 8)):
            all_tiles = ceil_div(count, height)
            task = (
                ceil_div(all_tiles, ceil_div(all_tiles * height, patches)),
                ceil_div(panels, parts),
            )
            blocking = block, ceil_div(channels, block), *task
            yield WinogradPlan(nest, conv, transforms, lanes, height, width, *blocking)


def ranked(nest: Nest, conv: Conv3x3, target: CpuTarget) -> list[tuple[float, WinogradPlan]]:
    """Its cycles count for more than the direct method's, since it also rounds more."""
    width, sizes = nest.panel, cost.Sizes.of(conv.contraction)
    assert width is not None
    plans = _plans(nest, conv, width, target)
    costed = ((_cycles(plan, sizes) / _WORTH_THE_ERROR, plan) for plan in plans)
    return sorted(costed, key=itemgetter(0))
