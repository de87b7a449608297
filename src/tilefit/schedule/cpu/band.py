"""A window over the results of a product, such as a depthwise convolution after a pointwise one.

The image between the two never leaves a core's cache. A task computes one band of its rows, for a
few channels, into scratch, and then slides the window over that band. Each half is a nest of its
own, with its family's plan. Rows that two bands share are computed by both.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

from tilefit.ir.address import axis, linearize, only_axes, points, unravel, volume
from tilefit.ir.cached import cached_property
from tilefit.ir.evaluation import estimate
from tilefit.ir.index import Index, clamp, minimum
from tilefit.ir.kernel import Buffer, View
from tilefit.ir.patterns.computed_image import ComputedImage, match_computed_image
from tilefit.ir.rounding import ceil_div, even_part
from tilefit.ir.term import rewrite, substitute
from tilefit.schedule.builder import KernelBuilder
from tilefit.schedule.cpu import contraction_tiles, cost, map
from tilefit.schedule.cpu.operands import Operands
from tilefit.schedule.cpu.plan import CpuCandidate, CpuPlan
from tilefit.schedule.nest import Nest, merge_axes
from tilefit.schedule.plan import PLAIN, Candidate, Parameters
from tilefit.schedule.scaled_sums import hoist_scale
from tilefit.targets.cpu import CpuTarget

_CHANNELS = 48  # in a task, if panels are narrower
_FEWEST_PIXELS = 32  # in a band, to fill several tiles


@dataclass(frozen=True)
class Bands:
    """A nest, cut into tasks."""

    nest: Nest
    image: ComputedImage
    rows: int  # of the result, in a band
    channels: int

    @cached_property
    def grid(self) -> tuple[Index, int, int]:
        *outer, down, _, channel = self.nest.axes
        count = ceil_div(estimate(down.extent), self.rows)
        return volume(outer), count, estimate(channel.extent) // self.channels

    @cached_property
    def shape(self) -> tuple[int, int, int]:
        """Of the image's band."""
        down = self.image.down
        rows = down.stride * (self.rows - 1) + estimate(down.tap.extent)
        return min(rows, len(down.inside)), len(self.image.across.inside), self.channels

    @cached_property
    def buffer(self) -> Buffer:
        return Buffer("band", self.image.value.dtype, self.shape[0] * self.shape[1] * self.shape[2])

    @cached_property
    def view(self) -> Buffer:
        """The buffer without its size, since only the guards show that reads lie inside."""
        return Buffer("image", self.buffer.dtype)

    @cached_property
    def halves(self) -> tuple[Nest, Nest]:
        """A task's product and window. A last band that would overhang moves back."""
        position, band, block = KernelBuilder().parallel(*self.grid)
        nest, image, down, across = self.nest, self.image, self.image.down, self.image.across
        *outer, _, column, channel = nest.axes
        first = minimum(band * self.rows, down.result.extent - self.rows)
        top = clamp(first * down.stride, down.inside.start, down.inside.stop - self.shape[0])
        y, x, c = (axis(f"band{n}", extent) for n, extent in enumerate(self.shape))
        at = unravel(position, outer) | {channel: block * self.channels + c}

        pixel = {down.pixel: top + y, across.pixel: across.inside.start + x}
        store, value = self.view.at(linearize((y, x, c), self.shape)), image.value
        axes, value = only_axes((y, x, c)), substitute(value, at | pixel)
        product = Nest("contraction", nest.buffers, axes, store, value, nest.panel)

        place = down.read - top, across.read - across.inside.start, c
        body = rewrite(nest.body, {image.term: self.view.at(linearize(place, self.shape))}.get)
        row = axis("row", self.rows)
        at[down.result] = first + row
        axes, store = only_axes((row, column, c)), substitute(nest.store, at)
        window = Nest("map", nest.buffers, axes, store, substitute(body, at), None)
        return hoist_scale(merge_axes(product)), hoist_scale(window)

    @cached_property
    def tasks(self) -> int:
        return max(estimate(self.grid[0]), 1) * self.grid[1] * self.grid[2]

    @property
    def repeats(self) -> float:
        """How often a pixel is computed, on average."""
        return self.grid[1] * self.shape[0] / len(self.image.down.inside)

    def wasted_cycles(self) -> float:
        """For each vector of the image."""
        steps = points(self.nest.reductions[0].axes)
        return (self.repeats - 1) * (steps / 2 + cost.op_cycles(self.image.value))


@dataclass(frozen=True)
class BandPlan(CpuPlan):
    family = "band"

    bands: Bands
    target: CpuTarget
    is_plain: bool = False

    @property
    def is_fallback(self) -> bool:
        return self.is_plain

    @cached_property
    def _halves(self) -> tuple[CpuPlan, CpuPlan]:
        product, window = self.bands.halves
        if self.is_plain:
            return map.plain_plan(product), map.plain_plan(window)
        tiled = contraction_tiles.single_task(product, self.target)
        return tiled, next(map.candidates(window, self.target)).plan

    def parameters(self) -> Parameters:
        return {"task_rows": self.bands.rows, "task_columns": self.bands.channels}

    def describe(self) -> str:
        halves = (plan.describe().partition(": ")[2].partition(",")[0] for plan in self._halves)
        band = f"{self.bands.rows} rows by {self.bands.channels} channels"
        return f"band: {band}, {', then '.join(halves)}"

    def cycles(self) -> Index:
        batch, down, across = self.bands.grid
        return batch * down * across * sum(plan.cycles() for plan in self._halves)

    def scratch(self) -> tuple[Buffer, ...]:
        return self.bands.buffer, *(x for plan in self._halves for x in plan.scratch())

    def emit(self, builder: KernelBuilder) -> None:
        builder.add(View(self.bands.view, self.bands.buffer, 0))
        builder.parallel(*self.bands.grid)
        for plan in self._halves:
            with builder.serially():
                plan.emit(builder)


def ranked_bands(nest: Nest, target: CpuTarget) -> list[Bands]:
    """Those that fit the cache, best first."""
    image, width, channels = match_computed_image(nest.body, nest.axes), nest.panel, nest.axes[-1]
    if not image or not width or not isinstance(channels.extent, int) or channels.extent % width:
        return []
    panels, rows = channels.extent // width, estimate(image.down.result.extent)
    count = max(n for n in range(1, max(_CHANNELS // width, 1) + 1) if panels % n == 0)
    heights = {even_part(rows, most) for most in range(1, rows + 1)}
    options = (Bands(nest, image, height, count * width) for height in sorted(heights))
    fitting = (bands for bands in options if bands.buffer.bytes <= target.l2_bytes // 4)
    large = (bands for bands in fitting if bands.shape[0] * bands.shape[1] >= _FEWEST_PIXELS)
    ranked = sorted(large, key=lambda bands: bands.repeats * cost.imbalance(bands.tasks))
    # An operand that is more than a load would be computed again for each block of channels.
    return ranked if ranked and Operands.of(ranked[0].halves[0])[1].direct is not None else []


def candidates(nest: Nest, target: CpuTarget) -> Iterator[CpuCandidate]:
    for best in ranked_bands(nest, target)[:1]:  # a tuning file's cache may fit none
        yield Candidate(BandPlan(nest, best, target), "bands")
        yield Candidate(BandPlan(nest, best, target, is_plain=True), PLAIN)


def variants(nest: Nest, target: CpuTarget) -> Iterator[CpuCandidate]:
    return (Candidate(BandPlan(nest, x, target), "bands") for x in ranked_bands(nest, target))
