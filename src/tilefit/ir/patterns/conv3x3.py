"""Matches the contractions that are 3x3 convolutions with a stride of 1."""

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
    """`image` is the left operand at the pixel `inputs`, where `inputs = outputs + taps`."""

    contraction: Contraction
    image: Scalar
    outputs: tuple[Axis, ...]
    taps: tuple[Axis, ...]
    inputs: tuple[Axis, ...]
    channel: Axis

    @property
    def other_rows(self) -> tuple[Axis, ...]:
        """The rows that no window slides along."""
        return tuple(axis for axis in self.contraction.rows if axis not in self.outputs)

    def pixel(self, at: dict[Axis, Index], *coordinates: Index) -> Scalar:
        """The image at these coordinates. It is zero beyond the last window."""
        place = dict(zip(self.inputs, coordinates, strict=True))
        bounds = [(index, axis.extent) for axis, index in place.items()]
        return within(bounds, substitute(self.image, at | place), 0)


def has_3x3_taps(contraction: Contraction) -> bool:
    """Whether it sums f32 over 3x3 taps and channels. This test needs no packed operands."""
    extents = [axis.extent for axis in contraction.k_axes]
    return extents.count(TAPS) == 2 and len(extents) > 2 and contraction.total.dtype is F32


def match_conv3x3(contraction: Contraction) -> Conv3x3 | None:
    taps = [axis for axis in contraction.k_axes if axis.extent == TAPS]
    channels = [axis for axis in contraction.k_axes if axis not in taps]
    if not has_3x3_taps(contraction) or len(channels) != 1:
        return None
    extent = channels[0].extent
    if not isinstance(extent, int) or extent < _FEWEST_CHANNELS or find(Dynamic, contraction.lhs):
        return None
    image, pairs = contraction.lhs, {}
    for tap, output in product(taps, contraction.rows):
        pixel = Axis(f"{tap.name}spot", output.extent + TAPS - 1)
        moved = substitute(image, {output: pixel, tap: 0})
        if tap not in pairs and substitute(moved, {pixel: output + tap}) is image:
            image, pairs[tap] = moved, (output, pixel)
    if len(pairs) != 2:
        return None
    taps.sort(key=lambda tap: contraction.rows.index(pairs[tap][0]))
    outputs, inputs = zip(*(pairs[tap] for tap in taps), strict=True)
    return Conv3x3(contraction, image, outputs, tuple(taps), inputs, channels[0])
