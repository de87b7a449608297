"""Broadcasting, ops on each element, and tensors made from nothing."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from functools import reduce

from tilefit.ir import index as ix
from tilefit.ir.dtypes import DType
from tilefit.ir.graph import Tensor
from tilefit.ir.index import Index, Shape
from tilefit.ir.scalar import Scalar, apply, cast, const, select
from tilefit.ops.builder import compute, fail, require, require_equal


def _one_when(extent: Index) -> Index:
    """An extent that is 1 exactly when this one is."""
    if isinstance(extent, ix.Min):
        open_options = [option for option in extent.options if not ix.at_most(2, option)]
        if len(open_options) == 1:
            return open_options[0]
    return extent


def _broadcast_extents(left: Index, right: Index) -> Index:
    if _one_when(left) == _one_when(right):
        require_equal(left, right, "extents differ")
        return left if left == _one_when(left) else right
    result = ix.broadcast(left, right)
    for extent in (left, right):
        require((extent - 1) * (extent - result), "extents do not broadcast", left, right)
    return result


def broadcast_shapes(*shapes: Sequence[Index]) -> Shape:
    rank = max(map(len, shapes))
    padded = [(1,) * (rank - len(shape)) + tuple(shape) for shape in shapes]
    return tuple(reduce(_broadcast_extents, extents) for extents in zip(*padded, strict=True))


def broadcast_indices(source: Shape, shape: Shape, indices: Sequence[Index]) -> Shape:
    """Where `source` is read for `indices` of the `shape` that it broadcasts to."""
    skipped = len(shape) - len(source)
    return tuple(
        index if _one_when(extent) == _one_when(wide) else index * ix.clamp(extent - 1, 0, 1)
        for extent, wide, index in zip(source, shape[skipped:], indices[skipped:], strict=True)
    )


def elementwise(
    function: Callable[..., Scalar], *operands: Tensor, dtype: DType | None = None
) -> Tensor:
    shape = broadcast_shapes(*(operand.shape for operand in operands))

    def element(*at: Index) -> Scalar:
        return function(*(x[broadcast_indices(x.shape, shape, at)] for x in operands))

    return compute(shape, element, dtype)


def broadcast_to(x: Tensor, shape: Sequence[Index]) -> Tensor:
    if x.rank > len(shape):
        fail(f"{x} does not broadcast to rank {len(shape)}")
    wide = tuple(shape)
    for extent, target in zip(reversed(x.shape), reversed(wide), strict=False):
        may_be_one = _one_when(extent) != _one_when(target)
        violation = (extent - target) * (extent - 1 if may_be_one else 1)
        require(violation, "extents do not broadcast", extent, target)
    return compute(wide, lambda *at: x[broadcast_indices(x.shape, wide, at)], x.dtype)


def convert(x: Tensor, dtype: DType) -> Tensor:
    return x if x.dtype is dtype else elementwise(lambda value: cast(value, dtype), x, dtype=dtype)


def full(shape: Sequence[Index], value: float, dtype: DType) -> Tensor:
    return compute(shape, lambda *_: const(value, dtype), dtype)


def sigmoid(x: Scalar) -> Scalar:
    return 1 / (1 + apply("exp", -x))


def log1p(x: Scalar) -> Scalar:
    """For finite x above -1. `log(1 + x)` alone would lose a small x to rounding."""
    total = 1 + x
    return apply("log", total) + (x - (total - 1)) / total


def softplus(x: Scalar) -> Scalar:
    return apply("max", x, 0) + log1p(apply("exp", -abs(x)))


def gelu(x: Scalar, *, with_tanh: bool) -> Scalar:
    if with_tanh:
        return 0.5 * x * (1 + apply("tanh", math.sqrt(2 / math.pi) * (x + 0.044715 * x * x * x)))
    return 0.5 * x * (1 + apply("erf", x * math.sqrt(0.5)))


def clip(x: Scalar, low: Scalar | float, high: Scalar | float) -> Scalar:
    return apply("min", apply("max", x, low), high)


def sign(x: Scalar) -> Scalar:
    return select(x > 0, 1, select(x < 0, -1, x) if x.dtype.kind != "unsigned" else x)


def floor_mod(x: Scalar, divisor: Scalar) -> Scalar:
    """The remainder with the divisor's sign."""
    rest = apply("rem", x, divisor)
    return select(apply("ne", rest, 0) & ((rest < 0) ^ (divisor < 0)), rest + divisor, rest)


def whole_power(x: Scalar, exponent: int) -> Scalar:
    if exponent <= 1:
        return x if exponent else const(1, x.dtype)
    half = whole_power(x, exponent // 2)
    return half * half * x if exponent % 2 else half * half
