"""Quotients and roots for Vulkan, whose own may be off by a few units in the last place.

Newton's method on an exact residual mends that. A result that the type holds comes out exact, and
any other is the nearest but for about one in a million.
"""

from __future__ import annotations

import math

import numpy as np

from tilefit.ir.dtypes import F32, F64
from tilefit.ir.scalar import Const, Scalar, apply, const, select
from tilefit.schedule.math.compensated import excess

_STEPS = {F32: 1, F64: 3}  # f64 is only promised the precision of f32


def _limit(x: Scalar, share: float) -> float:
    """The power of two that lies so far towards the end of the type's range."""
    return 2.0 ** int(np.finfo(x.dtype.numpy).maxexp * share)


def _into_range(large: Scalar, small: Scalar, power: float = 1) -> Scalar:
    """A factor, or its power, that keeps a reciprocal and a residual from over- and underflow."""
    up, down = _limit(large, 3 / 8) ** power, _limit(large, -1 / 4) ** power
    lowered = select(large > _limit(large, 1 / 2), const(down, large.dtype), 1)
    return select(small < _limit(small, -1 / 2), up, lowered)


def _is_mendable(rough: Scalar) -> Scalar:
    """Whether even its last place is a normal number."""
    info = np.finfo(rough.dtype.numpy)
    return (abs(rough) >= float(info.tiny / info.eps)) & (abs(rough) < math.inf)


def quotient(x: Scalar, y: Scalar) -> Scalar:
    if isinstance(y, Const) and abs(math.frexp(y.value)[0]) == 0.5 and 1e-30 < abs(y.value) < 1e30:
        return x * (1 / y.value)
    if any(isinstance(each, Const) and each.value == 0 for each in (x, y)):
        return x / y
    scale = _into_range(apply("max", abs(x), abs(y)), apply("min", abs(x), abs(y)))
    x, y = x * scale, y * scale
    result = rough = x / y
    for _ in range(_STEPS[x.dtype]):
        result -= excess(result, y, x) / y
    return select(_is_mendable(rough), result, rough)


def root(x: Scalar) -> Scalar:
    square = x * _into_range(x, x)
    result = rough = apply("sqrt", square)
    for _ in range(_STEPS[x.dtype]):
        result -= excess(result, result, square) * 0.5 / result
    return select(_is_mendable(rough), result, rough) * _into_range(x, x, -1 / 2)
