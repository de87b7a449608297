"""aten's reductions, scans, sorts and normalisations."""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np

from tilefit.frontends.mlir.table import Op
from tilefit.frontends.mlir.torch.aten import aten, number, result_type, scalar_type
from tilefit.ir import index as ix
from tilefit.ir.dtypes import BOOL, I64
from tilefit.ir.graph import Tensor
from tilefit.ir.reduction import ARGMAX, ARGMIN, MAX, MIN, PRODUCT, SUM, Reducer
from tilefit.ir.scalar import Scalar, apply, const
from tilefit.ops import reductions as ops
from tilefit.ops import serial
from tilefit.ops.attention import masked_softmax
from tilefit.ops.builder import fail
from tilefit.ops.elementwise import convert, elementwise, full
from tilefit.ops.formulas import power
from tilefit.ops.movement import reshape, squeeze, take_along_axis


def _axes(x: Tensor, axes: Any) -> Sequence[int]:
    if axes is None or axes == [] or x.rank == 0:
        return range(x.rank)
    return axes if isinstance(axes, list) else [axes]


def _finish(result: Tensor, x: Tensor, axes: Sequence[int], keep: bool) -> Tensor:
    result = convert(result, x.dtype)
    return result if keep else squeeze(result, axes)


def _accumulator(op: Op, x: Tensor, code: int | None) -> Tensor:
    return convert(x, result_type(op, scalar_type(code, x.dtype if x.dtype.is_float else I64)))


def _reduce(reducer: Reducer, op: Op, x: Tensor, axes: Any = None, keep: bool = False) -> Tensor:
    return _finish(ops.reduce(reducer, x, _axes(x, axes)), x, _axes(x, axes), keep)


def _total(
    reducer: Reducer, op: Op, x: Tensor, axes: Any, keep: bool, code: int | None = None
) -> Tensor:
    return _reduce(reducer, op, _accumulator(op, x, code), axes, keep)


@aten("mean.dim")
def mean(op: Op, x: Tensor, axes: Any, keep: bool, code: int | None) -> Tensor:
    x = _accumulator(op, x, code)
    return _finish(ops.mean(x, _axes(x, axes)), x, _axes(x, axes), keep)


def _position(reducer: Reducer, op: Op, x: Tensor, axis: int | None, keep: bool) -> Tensor:
    if axis is None:
        return reshape(ops.position_of(reducer, reshape(x, [x.size]), 0), (1,) * x.rank * keep)
    position = ops.position_of(reducer, x, axis)
    return position if keep else squeeze(position, [axis])


def _extreme(
    value: Reducer, position: Reducer, op: Op, x: Tensor, axis: int, keep: bool
) -> tuple[Tensor, Tensor]:
    return _reduce(value, op, x, axis, keep), _position(position, op, x, axis, keep)


aten("sum.dim_IntList")(partial(_total, SUM))
aten("prod.dim_int")(partial(_total, PRODUCT))
aten("sum")(lambda op, x, code: _total(SUM, op, x, None, False, code))
aten("torch.prims.sum")(lambda op, x, axes, code: _total(SUM, op, x, axes, False, code))
aten("mean")(lambda op, x, code: mean(op, x, None, False, code))
aten("amax", "max")(partial(_reduce, MAX))
aten("amin", "min")(partial(_reduce, MIN))
aten("any", "any.dim", "any.dims")(lambda op, x, *rest: _reduce(MAX, op, convert(x, BOOL), *rest))
aten("all", "all.dim", "all.dims")(lambda op, x, *rest: _reduce(MIN, op, convert(x, BOOL), *rest))
aten("argmax")(partial(_position, ARGMAX))
aten("argmin")(partial(_position, ARGMIN))
aten("max.dim")(partial(_extreme, MAX, ARGMAX))
aten("min.dim")(partial(_extreme, MIN, ARGMIN))
aten("softmax.int", "_softmax")(
    lambda op, x, axis, _: ops.softmax(_accumulator(op, x, None), [axis])
)
aten("log_softmax.int", "_log_softmax")(
    lambda op, x, axis, _: ops.log_softmax(_accumulator(op, x, None), [axis])
)
aten("_safe_softmax")(lambda op, x, axis, code: masked_softmax(_accumulator(op, x, code), axis))
aten("cumsum")(
    lambda op, x, axis, code: serial.scan(_accumulator(op, x, code), axis, Scalar.__add__)
)
aten("cumprod")(
    lambda op, x, axis, code: serial.scan(_accumulator(op, x, code), axis, Scalar.__mul__)
)


@aten("logsumexp")
def log_sum_exp(op: Op, x: Tensor, given: Any, keep: bool) -> Tensor:
    axes = _axes(x, given)
    return _finish(ops.log_sum_exp(x, axes), x, axes, keep)


@aten("var_mean.correction", "var_mean.dim")
def var_mean(op: Op, x: Tensor, given: Any, correction: Any, keep: bool) -> tuple[Tensor, Tensor]:
    axes, dtype = _axes(x, given), x.dtype.compute
    centre, count = ops.mean(x, axes), number(ix.product(x.shape[axis] for axis in axes), dtype)
    squares = elementwise(lambda value: value * value, elementwise(Scalar.__sub__, x, centre))
    freedom = apply("max", count - number(1 if correction is None else correction, dtype), 0)
    variance = elementwise(lambda total: total / freedom, ops.reduce(SUM, squares, axes))
    return _finish(variance, x, axes, keep), _finish(centre, x, axes, keep)


aten("var.correction", "var.dim")(lambda *operands: var_mean(*operands)[0])


@aten("std.correction", "std.dim")
def std(op: Op, x: Tensor, *options: Any) -> Tensor:
    variance, _ = var_mean(op, convert(x, x.dtype.compute), *options)
    return elementwise(partial(apply, "sqrt"), variance, dtype=x.dtype)


@aten("linalg_vector_norm", "norm.ScalarOpt_dim")
def vector_norm(
    op: Op, x: Tensor, order: float | None, given: Any, keep: bool, code: int | None = None
) -> Tensor:
    x, axes = _accumulator(op, x, code), _axes(x, given)
    degree, sizes = 2 if order is None else order, elementwise(abs, x)
    if math.isinf(degree):
        norm = ops.reduce(MAX if degree > 0 else MIN, sizes, axes)
    elif degree == 0:
        norm = ops.reduce(SUM, convert(convert(sizes, BOOL), sizes.dtype), axes)
    else:
        powers = elementwise(lambda size: power(size, const(degree, size.dtype)), sizes)
        total = ops.reduce(SUM, powers, axes)
        root = const(1 / degree, total.dtype)
        norm = elementwise(lambda t: apply("sqrt", t) if degree == 2 else power(t, root), total)
    return _finish(norm, x, axes, keep)


@aten("topk")
def top_k(
    op: Op, x: Tensor, count: Any, axis: int, largest: bool, *_: Any
) -> tuple[Tensor, Tensor]:
    order = serial.sorted_positions(x, axis, op.extent(count), descending=largest)
    return take_along_axis(x, order, axis), order


aten("sort")(lambda op, x, axis, descending: top_k(op, x, x.shape[axis], axis, descending))
aten("argsort")(lambda op, x, axis, down: top_k(op, x, x.shape[axis], axis, down)[1])


@aten("native_layer_norm", "layer_norm")
def layer_norm(
    op: Op,
    x: Tensor,
    shape: list[Any],
    scale: Tensor | None,
    shift: Tensor | None,
    epsilon: float,
    *_: Any,
) -> tuple[Tensor, ...]:
    normal, *statistics = ops.standardize(x, range(x.rank - len(shape), x.rank), epsilon)
    return ops.scale_and_shift(normal, scale, shift, x.dtype), *statistics


@aten("rms_norm")
def rms_norm(
    op: Op, x: Tensor, shape: list[Any], scale: Tensor | None, epsilon: float | None
) -> Tensor:
    epsilon = float(np.finfo(x.dtype.compute.numpy).eps) if epsilon is None else epsilon
    normal, _ = ops.rms_normalize(x, range(x.rank - len(shape), x.rank), epsilon)
    return ops.scale_and_shift(normal, scale, None, x.dtype)


@aten("group_norm")
def group_norm(
    op: Op,
    x: Tensor,
    groups: int,
    scale: Tensor | None,
    shift: Tensor | None,
    epsilon: float,
    *_: Any,
) -> tuple[Tensor, ...]:
    normal, *statistics = ops.standardize_groups(x, groups, epsilon)
    terms = (term and ops.per_channel(term, x) for term in (scale, shift))
    result = ops.scale_and_shift(reshape(normal, x.shape), next(terms), next(terms), x.dtype)
    return result, *(reshape(statistic, statistic.shape[:2]) for statistic in statistics)


aten("native_group_norm")(
    lambda op, x, scale, shift, n, c, size, groups, epsilon: group_norm(
        op, x, groups, scale, shift, epsilon
    )
)


@aten("batch_norm", "native_batch_norm")
def batch_norm(
    op: Op,
    x: Tensor,
    scale: Tensor | None,
    shift: Tensor | None,
    mean: Tensor,
    variance: Tensor,
    is_training: bool,
    momentum: float,
    epsilon: float,
    *_: Any,
) -> tuple[Tensor, ...]:
    if is_training:
        fail("training mode is not supported")
    nothing = full((0,), 0, x.dtype.compute)
    return ops.batch_normalize(x, scale, shift, mean, variance, epsilon), nothing, nothing


aten("_native_batch_norm_legit_no_training")(
    lambda op, *rest: batch_norm(op, *rest[:5], False, *rest[5:])
)
