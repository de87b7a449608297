"""Remainders and floored quotients."""

from __future__ import annotations

import math
from collections.abc import Callable

import numpy as np

from tilefit.ir.dtypes import F32, I32, I64, DType
from tilefit.ir.scalar import Scalar, apply, bitcast, cast, const, is_nan, select
from tilefit.ops.scalars.formulas import copy_sign


def _signs_differ(rest: Scalar, divisor: Scalar) -> Scalar:
    return apply("ne", rest, 0) & ((rest < 0) ^ (divisor < 0))


def remainder(x: Scalar, divisor: Scalar) -> Scalar:
    """With the sign of x."""
    return float_remainder(x, divisor) if x.dtype.is_float else apply("rem", x, divisor)


def floor_mod(x: Scalar, divisor: Scalar) -> Scalar:
    """The remainder with the divisor's sign."""
    rest = remainder(x, divisor)
    rest = select(_signs_differ(rest, divisor), rest + divisor, rest)
    return copy_sign(rest, divisor) if x.dtype.is_float else rest


def floor_divide(x: Scalar, divisor: Scalar) -> Scalar:
    if x.dtype.is_float:
        return _floor_divide_floats(x, divisor)
    quotient, rest = x / divisor, apply("rem", x, divisor)
    return select(_signs_differ(rest, divisor), quotient - 1, quotient)


def _floor_divide_floats(x: Scalar, divisor: Scalar) -> Scalar:
    """As Python's `//`. The rounded quotient of 1 and 0.1 is 10, though only 9 fit."""
    rest = float_remainder(x, divisor)
    near = (x - rest) / divisor
    near = select(_signs_differ(rest, divisor), near - 1, near)
    whole = apply("floor", near)
    whole = select(near - whole > 0.5, whole + 1, whole)
    whole = select(apply("eq", near, 0), copy_sign(near, x / divisor), whole)
    return select(apply("eq", divisor, 0), x / divisor, whole)


def _high_half(x: Scalar) -> Scalar:
    return cast((x if x.dtype.size == 8 else cast(x, I64)) >> 32, I64)


# A sum of integers may need more than 64 bits, so their two halves are summed apart.
HALVES: tuple[Callable[[Scalar], Scalar], ...] = _high_half, lambda x: cast(x, I64) & 0xFFFFFFFF


def divide_halves(high: Scalar, low: Scalar, divisor: Scalar) -> tuple[Scalar, Scalar]:
    """The floored quotient and the remainder of a sum, from the sums of the `HALVES`."""
    whole = floor_divide(high, divisor)
    rest = (high - whole * divisor << 32) + low
    return (whole << 32) + rest / divisor, apply("rem", rest, divisor)


def _product_modulo(a: Scalar, b: Scalar, modulus: Scalar, real: DType) -> Scalar:
    """Of either sign. Floats give the quotient to within a few units, so the products may wrap."""
    quotient = cast(cast(a, real) * cast(b, real) / cast(modulus, real), a.dtype)
    return apply("rem", a * b - quotient * modulus, modulus)


def float_remainder(x: Scalar, divisor: Scalar) -> Scalar:
    """As C's fmod, and exact: `digits * 2**gap` modulo the divisor's digits, by squaring."""
    real, integer = x.dtype, I32 if x.dtype is F32 else I64
    width, squarings = np.finfo(real.numpy).nmant, 4 if real is F32 else 6

    def parts(value: Scalar) -> tuple[Scalar, Scalar]:
        bits = bitcast(abs(value), integer)
        exponent = apply("max", bits >> width, 1)
        return bits - (exponent - 1 << width), exponent

    (digits, high), (modulus, low) = parts(x), parts(divisor)
    gap = apply("max", high - low, 0)
    power = apply("rem", const(1, integer) << (gap >> squarings), modulus)
    for bit in reversed(range(squarings)):
        doubled = select(apply("eq", gap & 1 << bit, 0), power, power + power)
        power = _product_modulo(power, doubled, modulus, real)
    rest = _product_modulo(power, apply("rem", digits, modulus), modulus, real)
    rest = select(rest < 0, rest + modulus, rest)
    size = cast(rest, real) * 2.0**-width * bitcast(low << width, real)
    is_undefined = ~(abs(x) < math.inf) | apply("eq", divisor, 0) | is_nan(divisor)
    return select(is_undefined, math.nan, select(abs(x) < abs(divisor), x, copy_sign(size, x)))
