"""Chooses the tiles and blocks of a contraction."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from functools import partial

from tilefit.ir.address import volume
from tilefit.ir.index import ceildiv, estimate
from tilefit.schedule.cpu import tiles, winograd_tiles
from tilefit.schedule.cpu.contraction import ContractionPlan
from tilefit.schedule.cpu.factors import Factors
from tilefit.schedule.cpu.map import plain_plan
from tilefit.schedule.cpu.plan import CpuPlan
from tilefit.schedule.cpu.sweep import op_cycles
from tilefit.schedule.nest import Nest
from tilefit.schedule.rounding import even_part, round_up
from tilefit.targets.cpu import CpuTarget
from tilefit.transforms.windows import sliding

_MOST_STAGED_DEPTH = 512


def candidates(nest: Nest, target: CpuTarget) -> Iterator[CpuPlan]:
    steps, factors = Factors.of(nest)
    found, width = factors.found, nest.panel
    assert width is not None
    if not target.precise and (window := sliding(found)):
        yield from winograd_tiles.candidates(nest, window, target)
    total = found.total
    sizes, lanes = tiles.Sizes.of(found), target.lanes(total.dtype)
    if factors.is_decoded:
        sizes = replace(sizes, decoding=(1 + op_cycles(found.rhs)) / lanes)
    target = tiles.for_groups(target, factors.group)
    depth = tiles.depth_block(sizes, width, target)
    if factors.direct is None:
        depth = min(depth, _MOST_STAGED_DEPTH)
    *taps, inner = total.axes
    segment = depth
    if isinstance(inner.extent, int):
        segment = even_part(inner.extent, depth)
        segment = segment if segment == inner.extent else round_up(segment, lanes)
    count = max(estimate(volume(taps) * ceildiv(inner.extent, segment)), 1)
    segments = even_part(count, max(depth // segment, 1))
    prefetch = sizes.depth * sizes.columns * sizes.element_bytes > target.l2_bytes // 4
    cycles = partial(tiles.panel_cycles, sizes, vectors=width // lanes)
    for height in sorted(tiles.fitting_heights(width // lanes, target), key=cycles):
        work = cycles(height) * sizes.batch * sizes.columns / width
        shape = tiles.task_shape(sizes, height, width, segment * segments, work, target)
        yield ContractionPlan(
            steps, factors, lanes, height, width, segment, segments, *shape, prefetch
        )
    yield plain_plan(nest)
