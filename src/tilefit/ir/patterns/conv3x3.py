"""Tells the contractions that are 3x3 convolutions with a stride of 1, by their structure."""

from __future__ import annotations

from dataclasses import dataclass
from itertools import product

from tilefit.ir.dtypes import F32
from tilefit.ir.index import Axis, Index
from tilefit.ir.patterns.contraction import Contraction
from tilefit.ir.scalar import Dynamic, Scalar, within
from tilefit.ir.term import find, substitute

TAPS = 3
_FEWEST_CHANNELS = 16


@dataclass(frozen=True)
class Conv3x3:
    """`image` is the left operand in terms of `spots`: each is a step plus a tap."""

    found: Contraction
    image: Scalar
    steps: tuple[Axis, ...]
    taps: tuple[Axis, ...]
    spots: tuple[Axis, ...]
    channel: Axis

    @property
    def others(self) -> tuple[Axis, ...]:
        """The rows that no window slides along."""
        return tuple(axis for axis in self.found.rows if axis not in self.steps)

    def pixel(self, at: dict[Axis, Index], *spots: Index) -> Scalar:
        """Zero beyond the last window."""
        places = dict(zip(self.spots, spots, strict=True))
        bounds = [(spot, axis.extent) for axis, spot in places.items()]
        return within(bounds, substitute(self.image, at | places), 0)


def has_3x3_taps(found: Contraction) -> bool:
    """Whether it sums f32 over 3x3 taps, and more. That shows before its operands are packed."""
    extents = [axis.extent for axis in found.total.axes]
    return extents.count(TAPS) == 2 and len(extents) > 2 and found.total.dtype is F32


def match_conv3x3(found: Contraction) -> Conv3x3 | None:
    taps = [axis for axis in found.total.axes if axis.extent == TAPS]
    channels = [axis for axis in found.total.axes if axis not in taps]
    if not has_3x3_taps(found) or len(channels) != 1:
        return None
    extent = channels[0].extent
    if not isinstance(extent, int) or extent < _FEWEST_CHANNELS or find(Dynamic, found.lhs):
        return None
    image, pairs = found.lhs, {}
    for tap, step in product(taps, found.rows):
        spot = Axis(f"{tap.name}spot", step.extent + TAPS - 1)
        moved = substitute(image, {step: spot, tap: 0})
        if tap not in pairs and substitute(moved, {spot: step + tap}) is image:
            image, pairs[tap] = moved, (step, spot)
    if len(pairs) != 2:
        return None
    taps.sort(key=lambda tap: found.rows.index(pairs[tap][0]))
    steps, spots = zip(*(pairs[tap] for tap in taps), strict=True)
    return Conv3x3(found, image, steps, tuple(taps), spots, channels[0])
