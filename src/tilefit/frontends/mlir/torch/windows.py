"""aten's convolutions and pools."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from tilefit.frontends.mlir.table import Op
from tilefit.frontends.mlir.torch.aten import aten, mapped, number, require_same_type
from tilefit.ir import index as ix
from tilefit.ir.address import linearize
from tilefit.ir.dtypes import I64
from tilefit.ir.graph import Tensor
from tilefit.ir.index import Index
from tilefit.ir.reduction import ARGMAX, MAX, SUM
from tilefit.ir.scalar import Scalar, index_value, within
from tilefit.ops import windows as ops
from tilefit.ops.builder import compute, fail, over
from tilefit.ops.elementwise import convert
from tilefit.ops.movement import reshape, squeeze, unsqueeze
from tilefit.ops.reductions import mean, per_channel
from tilefit.ops.windows import Window


def _each(values: Any, count: int) -> list[Any]:
    listed = values if isinstance(values, list) else [values]
    return listed * count if len(listed) == 1 else listed


def _windows(sizes: Sequence[Index], strides: Any, pads: Any, dilations: Any) -> list[Window]:
    strides, pads, dilations = (_each(values, len(sizes)) for values in (strides, pads, dilations))
    if min(*strides, *dilations) < 1 or min(pads) < 0:
        fail("strides and dilations must be positive, and padding not negative")
    return [Window(*each) for each in zip(sizes, strides, dilations, pads, pads, strict=True)]


@aten("convolution", "_convolution")
def convolution(
    op: Op,
    x: Tensor,
    weights: Tensor,
    bias: Tensor | None,
    strides: Any,
    pads: Any,
    dilations: Any,
    is_transposed: bool,
    extras: Any,
    groups: int,
    *_: Any,
) -> Tensor:
    require_same_type(x, weights)
    windows = _windows(weights.shape[2:], strides, pads, dilations)
    if is_transposed:
        grown = zip(windows, _each(extras, len(windows)), strict=True)
        result = ops.convolve_transposed(
            x, weights, [replace(w, after=w.after - n) for w, n in grown], groups
        )
    else:
        result = ops.convolve(x, weights, windows, groups)
    return mapped(Scalar.__add__, x.dtype, result, per_channel(bias, result)) if bias else result


aten("conv1d", "conv2d", "conv3d")(
    lambda op, *rest: convolution(op, *rest[:6], False, [0], rest[6])
)


def _pooled(
    pool: Callable[[Tensor, list[Window]], Tensor], rank: int, x: Tensor, *window: Any
) -> Tensor:
    sizes, strides, pads, dilations, round_up = window
    windows = _windows(_each(sizes, rank), strides or sizes, pads, dilations)
    windows = [replace(each, round_up=bool(round_up)) for each in windows]
    missing = range(rank + 2 - x.rank)  # the batch axis is optional
    return squeeze(pool(unsqueeze(x, missing), windows), missing)


def _max_pool(rank: int, op: Op, x: Tensor, *window: Any) -> tuple[Tensor, Tensor]:
    values = _pooled(partial(ops.pool, MAX, dtype=x.dtype), rank, x, *window)
    return values, _pooled(ops.max_pool_positions, rank, x, *window)


def _average_pool(rank: int, op: Op, x: Tensor, *options: Any) -> Tensor:
    sizes, strides, pads, round_up, count_padding, *divisor = options
    if any(divisor):
        fail("`divisor_override` is not supported")
    pool = partial(ops.average_pool, count_padding=count_padding)
    return _pooled(pool, rank, x, sizes, strides, pads, 1, round_up)


class _AdaptiveWindows:
    """`counts` windows that cover the last axes of `x`. They may overlap and differ in length."""

    def __init__(self, x: Tensor, counts: Sequence[Index]) -> None:
        self.x, self.leading = x, x.rank - len(counts)
        self.axes = list(zip(x.shape[self.leading :], counts, strict=True))
        self.shape = (*x.shape[: self.leading], *counts)
        self.longest = [ix.ceildiv(extent, count) + 1 for extent, count in self.axes]

    def spans(self, at: Sequence[Index]) -> list[tuple[Index, Index]]:
        """The start and the length of the window for `at`, along each axis."""
        spans = []
        for step, (extent, count) in zip(at[self.leading :], self.axes, strict=True):
            start = ix.floordiv(step * extent, count)
            spans.append((start, ix.ceildiv((step + 1) * extent, count) - start))
        return spans

    def tap(self, at: Sequence[Index], taps: Sequence[Index], fill: float) -> tuple[Scalar, Scalar]:
        """An element of the window for `at`, and its position in the image."""
        starts, lengths = zip(*self.spans(at), strict=True)
        places = [start + tap for start, tap in zip(starts, taps, strict=True)]
        left = [length - 1 - tap for length, tap in zip(lengths, taps, strict=True)]
        inside = list(zip(left, self.longest, strict=True))
        value = self.x[*at[: self.leading], *places]
        position = index_value(linearize(places, self.x.shape[self.leading :]))
        return within(inside, value, fill), within(inside, position, I64.highest)


def _adaptive_average_pool(op: Op, x: Tensor, counts: list[Any]) -> Tensor:
    windows = _AdaptiveWindows(x, list(map(op.extent, counts)))
    if all(ix.mod(extent, count) == 0 for extent, count in windows.axes):
        parts = [n for extent, count in windows.axes for n in (count, ix.floordiv(extent, count))]
        split = reshape(x, (*x.shape[: windows.leading], *parts))
        axes = range(1 - len(parts), 0, 2)
        return squeeze(convert(mean(split, axes), x.dtype), axes)

    def element(*at: Index) -> Scalar:
        total = over(SUM, windows.longest, lambda *taps: windows.tap(at, taps, 0)[0])
        return total / number(ix.product(length for _, length in windows.spans(at)), x.dtype)

    return compute(windows.shape, element, x.dtype)


def _adaptive_max_pool(op: Op, x: Tensor, counts: list[Any]) -> tuple[Tensor, Tensor]:
    windows = _AdaptiveWindows(x, list(map(op.extent, counts)))

    def best(pick: int, *at: Index) -> Scalar:
        lowest = x.dtype.lowest
        return over(ARGMAX, windows.longest, lambda *taps: windows.tap(at, taps, lowest), pick)

    values = compute(windows.shape, partial(best, 0), x.dtype)
    return values, compute(windows.shape, partial(best, 1))


for _rank in (1, 2, 3):
    aten(f"max_pool{_rank}d", f"max_pool{_rank}d_with_indices")(partial(_max_pool, _rank))
    aten(f"avg_pool{_rank}d")(partial(_average_pool, _rank))
    aten(f"adaptive_avg_pool{_rank}d", f"_adaptive_avg_pool{_rank}d")(_adaptive_average_pool)
    aten(f"adaptive_max_pool{_rank}d")(_adaptive_max_pool)
