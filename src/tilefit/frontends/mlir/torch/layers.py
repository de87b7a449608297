"""aten's matrix products, attention, convolutions, pools and resizing."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from tilefit.frontends.known_values import nearest_fraction
from tilefit.frontends.mlir.table import Op
from tilefit.frontends.mlir.torch.aten import aten, mapped, number
from tilefit.ir import index as ix
from tilefit.ir.graph import Tensor
from tilefit.ir.index import Index
from tilefit.ir.reduction import MAX
from tilefit.ir.scalar import Scalar
from tilefit.ops import windows as ops
from tilefit.ops.attention import attention
from tilefit.ops.builder import compute, fail, replaced, require
from tilefit.ops.elementwise import broadcast_to, convert
from tilefit.ops.matrix import matmul, transpose_matrices
from tilefit.ops.movement import reshape, squeeze, unsqueeze
from tilefit.ops.reductions import mean, per_channel
from tilefit.ops.resample import Grid, sample_floor, sample_linear
from tilefit.ops.windows import Window


def _same_type(*tensors: Tensor) -> None:
    if len({tensor.dtype for tensor in tensors}) > 1:
        fail(f"the element types of {' and '.join(map(str, tensors))} differ")


@aten("mm", "bmm", "matmul", "mv", "dot")
def product(op: Op, lhs: Tensor, rhs: Tensor) -> Tensor:
    _same_type(lhs, rhs)
    return matmul(lhs, rhs)


@aten("addmm", "baddbmm")
def add_product(op: Op, addend: Tensor, lhs: Tensor, rhs: Tensor, beta: Any, alpha: Any) -> Tensor:
    """With `beta` at zero the addend is not read, so a NaN in it does not spread."""
    result = product(op, lhs, rhs)
    if alpha != 1:
        result = mapped(Scalar.__mul__, lhs.dtype, result, alpha)
    if beta == 0:
        return result
    addend = addend if beta == 1 else mapped(Scalar.__mul__, lhs.dtype, addend, beta)
    return mapped(Scalar.__add__, lhs.dtype, result, broadcast_to(addend, result.shape))


@aten("linear")
def linear(op: Op, x: Tensor, weights: Tensor, bias: Tensor | None) -> Tensor:
    return add_product(op, bias or x, x, transpose_matrices(weights), int(bias is not None), 1)


@aten("scaled_dot_product_attention")
def scaled_attention(
    op: Op,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None,
    dropout: float,
    is_causal: bool,
    scale: Any,
    shares_heads: bool = False,
) -> Tensor:
    _same_type(query, key, value)
    if dropout:
        fail("dropout is not supported")

    def for_each_head(x: Tensor) -> Tensor:
        heads, axis = query.shape[-3], x.rank - 3
        require(ix.mod(heads, x.shape[axis]), "the head counts do not divide", heads, x.shape[axis])
        group = ix.floordiv(heads, x.shape[axis])
        return compute(
            replaced(x.shape, axis, heads),
            lambda *at: x[replaced(at, axis, at[axis] // group)],
            x.dtype,
        )

    if shares_heads:
        key, value = for_each_head(key), for_each_head(value)
    factor = None if scale is None else number(scale, query.dtype)
    return attention(query, key, value, mask, factor, is_causal=bool(is_causal))


def _each(values: Any, count: int) -> list[Any]:
    values = values if isinstance(values, list) else [values]
    return values * count if len(values) == 1 else values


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
    _same_type(x, weights)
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
    pool: Any,
    rank: int,
    x: Tensor,
    sizes: Any,
    strides: Any,
    pads: Any,
    dilations: Any,
    round_up: bool,
) -> Tensor:
    windows = _windows(_each(sizes, rank), strides or sizes, pads, dilations)
    missing = range(rank + 2 - x.rank)  # the batch axis is optional
    return squeeze(
        pool(unsqueeze(x, missing), [replace(w, round_up=bool(round_up)) for w in windows]), missing
    )


def _max_pool(rank: int, op: Op, x: Tensor, *window: Any) -> tuple[Tensor, Tensor]:
    return tuple(
        _pooled(pool, rank, x, *window)
        for pool in (partial(ops.pool, MAX, dtype=x.dtype), ops.max_pool_positions)
    )  # type: ignore[return-value]


def _average_pool(
    rank: int,
    op: Op,
    x: Tensor,
    sizes: Any,
    strides: Any,
    pads: Any,
    round_up: bool,
    count_padding: bool,
    divisor: Any = None,
) -> Tensor:
    if divisor is not None:
        fail("`divisor_override` is not supported")
    return _pooled(
        partial(ops.average_pool, count_padding=count_padding),
        rank,
        x,
        sizes,
        strides,
        pads,
        1,
        round_up,
    )


def _adaptive_average_pool(op: Op, x: Tensor, counts: list[int]) -> tuple[Tensor, ...]:
    sizes = []
    for extent, count in zip(x.shape[-len(counts) :], counts, strict=True):
        require(ix.mod(extent, count), "only whole windows are supported", extent, count)
        sizes.append(ix.floordiv(extent, count))
    parts = [n for pair in zip(counts, sizes, strict=True) for n in pair]
    split, axes = reshape(x, (*x.shape[: -len(counts)], *parts)), range(-len(parts) + 1, 0, 2)
    return (squeeze(convert(mean(split, axes), x.dtype), axes),)


for _rank in (1, 2, 3):
    aten(f"max_pool{_rank}d", f"max_pool{_rank}d_with_indices")(partial(_max_pool, _rank))
    aten(f"avg_pool{_rank}d")(partial(_average_pool, _rank))
    aten(f"adaptive_avg_pool{_rank}d", f"_adaptive_avg_pool{_rank}d")(_adaptive_average_pool)


@aten("__interpolate.size_list_scale_list")
def interpolate(
    op: Op,
    x: Tensor,
    sizes: Any,
    scales: Any,
    mode: str,
    align_corners: Any = None,
    recompute: Any = None,
    antialias: bool = False,
) -> Tensor:
    if mode not in ("nearest", "linear", "bilinear", "trilinear") or antialias:
        fail(
            f"mode {mode[:40]!r} is not supported"
            if not antialias
            else "`antialias` is not supported"
        )
    for axis, scale in enumerate(scales or [None] * len(sizes), 2):
        extent = x.shape[axis]
        grown, given = nearest_fraction(scale).as_integer_ratio() if scale else (0, 1)
        count = op.extent(sizes[axis - 2]) if sizes else extent * grown // given
        step, unit = (given, grown) if scale and not recompute else (extent, count)
        if mode == "nearest":
            x = sample_floor(x, axis, Grid(count, step, 0, unit))
        elif align_corners:
            x = sample_linear(x, axis, Grid(count, extent - 1, 0, ix.maximum(count - 1, 1)))
        else:
            x = sample_linear(x, axis, Grid(count, 2 * step, step - unit, 2 * unit))
    return x


for _rank, _linear in ((1, "linear"), (2, "bilinear"), (3, "trilinear")):
    _nearest, _linear = f"upsample_nearest{_rank}d", f"upsample_{_linear}{_rank}d"
    aten(f"{_nearest}.vec")(
        lambda op, x, sizes, scales: interpolate(op, x, sizes, scales, "nearest")
    )
    aten(_nearest)(lambda op, x, sizes, *scales: interpolate(op, x, sizes, list(scales), "nearest"))
    aten(f"{_linear}.vec")(
        lambda op, x, sizes, align, scales: interpolate(op, x, sizes, scales, "linear", align)
    )
    aten(_linear)(
        lambda op, x, sizes, align, *scales: interpolate(
            op, x, sizes, list(scales), "linear", align
        )
    )
