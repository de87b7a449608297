"""Functions of scalars, in terms of the IR's few ops."""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import cache

import numpy as np

from tilefit.ir.dtypes import BOOL, F64, I32, I64
from tilefit.ir.scalar import Const, Scalar, apply, bitcast, cast, const, select

Formula = Callable[..., Scalar]


def log1p(x: Scalar) -> Scalar:
    """`log(1 + x)` alone would lose a small x to rounding."""
    total = 1 + x
    return apply("log", total) + select(abs(x) < 1, (x - (total - 1)) / total, 0)


def clip(x: Scalar, low: Scalar | float, high: Scalar | float) -> Scalar:
    return apply("min", apply("max", x, low), high)


def sign(x: Scalar) -> Scalar:
    return select(x > 0, 1, select(x < 0, -1, x) if x.dtype.kind != "unsigned" else x)


def round_half_away(x: Scalar) -> Scalar:
    whole = apply("trunc", x)
    return select(abs(x - whole) >= 0.5, whole + sign(x), whole)


def expm1(x: Scalar) -> Scalar:
    half = apply("tanh", x * 0.5)
    return select(abs(x) < 0.5, 2 * half / (1 - half), apply("exp", x) - 1)


_ERFC_POLE, _ERFC_END = 4, 26.5


@cache
def _scaled_erfc_series(degree: int) -> list[float]:
    """`erfc(x) exp(x²) (1 + 2x)`, which stays near 1, in powers of `(x - 4) / (x + 4)`."""

    def scaled(ratio: float) -> float:
        x = _ERFC_POLE * (1 + ratio) / (1 - ratio)
        head = round(x * 64) / 64
        return (
            math.erfc(x) * math.exp(head * head) * math.exp((x - head) * (x + head)) * (1 + 2 * x)
        )

    domain = -1, (_ERFC_END - _ERFC_POLE) / (_ERFC_END + _ERFC_POLE)
    fit = np.polynomial.Chebyshev.interpolate(np.vectorize(scaled), degree, domain)
    return list(map(float, fit.convert(kind=np.polynomial.Polynomial).coef))


def erfc(x: Scalar) -> Scalar:
    """`1 - erf(x)` would lose the tail."""
    size = apply("min", abs(x), 28)
    ratio = (size - _ERFC_POLE) / (size + _ERFC_POLE)
    series: Scalar = const(0, x.dtype)
    for coefficient in reversed(_scaled_erfc_series(22 if x.dtype is F64 else 10)):
        series = series * ratio + coefficient
    head = apply("round", size * 64) / 64  # its square is exact
    tail = series / (1 + 2 * size) * apply("exp", (head - size) * (head + size))
    tail *= apply("exp", -head * head)
    return select(size < 0.5, 1 - apply("erf", x), select(x < 0, 2 - tail, tail))


def tan(x: Scalar) -> Scalar:
    return apply("sin", x) / apply("cos", x)


def shift_bits(x: Scalar, count: Scalar, *, left: bool) -> Scalar:
    """A count that is out of range shifts every bit out."""
    last = 8 * x.dtype.size - 1
    in_range = (count >= 0) & (count <= last)
    shifted = apply("shl" if left else "shr", x, select(in_range, count, last))
    return shifted if x.dtype.kind == "signed" and not left else select(in_range, shifted, 0)


def logarithm(x: Scalar, base: int) -> Scalar:
    """Exact at the powers of the base, since the result is often rounded up or down."""
    near = apply("log", x) / math.log(base)
    whole = apply("round", near)
    return select(apply("eq", apply("pow", base, whole), x), whole, near)


def _half_exp(x: Scalar) -> Scalar:
    """`exp(x)` would overflow before its half does."""
    root = apply("exp", x * 0.5)
    return root * 0.5 * root


def sinh(x: Scalar) -> Scalar:
    return select(abs(x) < 1, (expm1(x) - expm1(-x)) * 0.5, _half_exp(x) - _half_exp(-x))


def cosh(x: Scalar) -> Scalar:
    return apply("max", _half_exp(x) + _half_exp(-x), 1)


def copy_sign(size: Scalar, sign: Scalar) -> Scalar:
    return select(bitcast(sign, I64 if sign.dtype is F64 else I32) < 0, -abs(size), abs(size))


def binade(x: Scalar) -> Scalar:
    """The power of two at or below a normal number's size."""
    integer = I64 if x.dtype is F64 else I32
    return bitcast(bitcast(x, integer) & bitcast(const(math.inf, x.dtype), integer), x.dtype)


def atan(x: Scalar) -> Scalar:
    """Halving the angle three times leaves a tangent below 0.2, for which a short series does."""
    small = clip(x, -1e18, 1e18)
    for _ in range(3):
        small = small / (1 + apply("sqrt", 1 + small * small))
    series: Scalar = const(0, x.dtype)
    for term in reversed(range(12 if x.dtype is F64 else 6)):
        series = 1 / (2 * term + 1) - small * small * series
    return 8 * small * series


def asin(x: Scalar) -> Scalar:
    return atan2(x, apply("sqrt", (1 - x) * (1 + x)))


def acos(x: Scalar) -> Scalar:
    return atan2(apply("sqrt", (1 - x) * (1 + x)), x)


def _inverse_hyperbolic(x: Scalar, excess: Scalar) -> Scalar:
    """`log(1 + excess)`. That tends to `log(2 * x)`, which serves before a square overflows."""
    return select(x > 1e9, apply("log", x) + math.log(2), log1p(excess))


def asinh(x: Scalar) -> Scalar:
    size = abs(x)
    return copy_sign(_inverse_hyperbolic(size, size + x * x / (1 + apply("sqrt", 1 + x * x))), x)


def acosh(x: Scalar) -> Scalar:
    return _inverse_hyperbolic(x, x - 1 + apply("sqrt", x - 1) * apply("sqrt", x + 1))


def atanh(x: Scalar) -> Scalar:
    return (log1p(x) - log1p(-x)) * 0.5


def atan2(y: Scalar, x: Scalar) -> Scalar:
    # Equal sizes cover the two cases whose ratio is no number: both zero, and both infinite.
    slope = select(apply("eq", abs(y), abs(x)), sign(abs(y)), abs(y / x))
    is_left = copy_sign(const(1, x.dtype), x) < 0
    return copy_sign(select(is_left, math.pi - atan(slope), atan(slope)), y)


def hypot(x: Scalar, y: Scalar) -> Scalar:
    """Squares would overflow."""
    large, small = apply("max", abs(x), abs(y)), apply("min", abs(x), abs(y))
    ratio = select(apply("eq", small, large), 1, small / large)
    size = large * apply("sqrt", 1 + ratio * ratio)
    return select(is_infinite(x) | is_infinite(y), math.inf, size)


def power(x: Scalar, exponent: Scalar) -> Scalar:
    """Small whole exponents that are constants become products."""
    if isinstance(exponent, Const) and exponent.value in range(17):
        return whole_power(x, int(exponent.value))
    if x.dtype.is_float and exponent.dtype.is_integer:  # as a float, a large one is always even
        size = apply("pow", abs(x), cast(exponent, x.dtype))
        is_negative = (x < 0) | (1 / x < 0)
        return select(cast(exponent & 1, BOOL) & is_negative, -size, size)
    if x.dtype.is_float:
        return apply("pow", x, cast(exponent, x.dtype))
    if exponent.dtype.is_integer:
        return _integer_power(x, exponent)
    return cast(apply("pow", cast(x, F64), cast(exponent, F64)), x.dtype)


def _integer_power(x: Scalar, exponent: Scalar) -> Scalar:
    """By squaring, so it wraps as products do. A negative exponent truncates the fraction."""
    result: Scalar = const(1, x.dtype)
    square = x
    for bit in range(int(exponent.dtype.highest).bit_length()):
        result *= select(cast(exponent & 1 << bit, BOOL), square, 1)
        square *= square
    return select((exponent < 0) & apply("ne", abs(x), 1), 0, result)


def whole_power(x: Scalar, exponent: int) -> Scalar:
    if exponent <= 1:
        return x if exponent else const(1, x.dtype)
    half = whole_power(x, exponent // 2)
    return half * half * x if exponent % 2 else half * half


def cbrt(x: Scalar) -> Scalar:
    """No float is a third, so a power is only near. The roots of cubes must be exact."""
    near = apply("pow", abs(x), 1 / 3)
    better = near + (abs(x) / (near * near) - near) / 3
    return copy_sign(select((near > 0) & (near < math.inf), better, near), x)


def root(x: Scalar, order: int) -> Scalar:
    if order <= 2:
        return apply("sqrt", x) if order == 2 else x
    return cbrt(x) if order == 3 else apply("pow", x, 1 / order)


def rsqrt(x: Scalar) -> Scalar:
    return 1 / apply("sqrt", x)


def is_infinite(x: Scalar) -> Scalar:
    return apply("eq", abs(x), math.inf) if x.dtype.is_float else const(False, BOOL)


def is_finite(x: Scalar) -> Scalar:
    return abs(x) < math.inf if x.dtype.is_float else const(True, BOOL)


def _unary(op: str) -> Formula:
    return lambda x: apply(op, x)


# The functions of floats that every framework has, by their names in C.
FLOAT_FUNCTIONS: dict[str, Formula] = {
    **{op: _unary(op) for op in ("exp", "log", "sqrt", "erf", "tanh", "sin", "cos")},
    **{f.__name__: f for f in (tan, asin, acos, atan, atan2, sinh, cosh, asinh, acosh, atanh)},
    **{f.__name__: f for f in (expm1, log1p, erfc, rsqrt)},
    "exp2": lambda x: apply("pow", 2, x),
    "log2": lambda x: logarithm(x, 2),
    "log10": lambda x: logarithm(x, 10),
}
