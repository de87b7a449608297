"""Functions of a number's bits."""

from __future__ import annotations

import math

from tilefit.ir.dtypes import BY_NAME, U32, DType
from tilefit.ir.narrow_floats import reinterpret
from tilefit.ir.scalar import Scalar, apply, cast, is_nan, select


def unsigned(x: Scalar, width: int | None = None) -> Scalar:
    """The low `width` bits of an integer, or all of them."""
    value = cast(x, BY_NAME[f"ui{8 * x.dtype.size}"])
    return value if width in (None, value.dtype.width) else value & (1 << (width or 0)) - 1


def count_ones(x: Scalar, width: int | None = None) -> Scalar:
    """Sums neighbouring bits, then pairs, then nibbles. A product adds up the bytes."""
    bits = unsigned(x, width)
    bits = cast(bits, U32) if bits.dtype.size < 4 else bits
    ones = int(bits.dtype.highest)
    bits -= bits >> 1 & ones // 3
    bits = (bits & ones // 5) + (bits >> 2 & ones // 5)
    bits = bits + (bits >> 4) & ones // 17
    return cast(bits * (ones // 255) >> bits.dtype.width - 8, x.dtype)


def leading_zeros(x: Scalar, width: int | None = None) -> Scalar:
    bits = unsigned(x, width)
    for step in range(bits.dtype.width.bit_length() - 1):
        bits |= bits >> (1 << step)
    return cast(count_ones(~bits, width), x.dtype)


def total_order(x: Scalar) -> Scalar:
    """An integer in the order of IEEE 754's totalOrder: -NaN is the least, and -0 is below 0."""
    bits = reinterpret(x, x.dtype, BY_NAME[f"i{x.dtype.width}"])
    return select(bits < 0, bits ^ bits.dtype.highest, bits)


def next_after(x: Scalar, toward: Scalar, dtype: DType) -> Scalar:
    """For a float type of whole bytes, with a sign bit."""
    integer, sign = BY_NAME[f"ui{dtype.width}"], 1 << dtype.width - 1
    bits, other = (reinterpret(value, dtype, integer) for value in (x, toward))
    size, other_size = bits & sign - 1, other & sign - 1
    is_inward = ((bits ^ other) >= sign) | (other_size < size)
    moved = select(size < 1, other & sign | 1, select(is_inward, bits - 1, bits + 1))
    is_there = apply("eq", bits, other) | ((size | other_size) < 1)
    result = reinterpret(select(is_there, other, moved), integer, dtype)
    return select(is_nan(x) | is_nan(toward), math.nan, result)


def with_precision(x: Scalar, exponent_bits: int, fraction_bits: int) -> Scalar:
    """The nearest float of such a format. Those that would be subnormal in it become zero."""
    own_fraction, width = (23, 32) if x.dtype.size == 4 else (52, 64)
    integer, sign = BY_NAME[f"ui{width}"], 1 << width - 1
    bits = reinterpret(x, x.dtype, integer)
    if (dropped := own_fraction - fraction_bits) > 0:
        bits = bits + (bits >> dropped & 1) + ((1 << dropped - 1) - 1) >> dropped << dropped
    if exponent_bits < (own_exponent := width - 1 - own_fraction):
        exponent = (bits & sign - 1) >> own_fraction
        bias, reach = (1 << own_exponent - 1) - 1, (1 << exponent_bits - 1) - 1
        infinity = bits & sign | 2 * bias + 1 << own_fraction
        bits = select(exponent > bias + reach, infinity, bits)
        bits = select(exponent <= bias - reach, bits & sign, bits)
    return select(is_nan(x), x, reinterpret(bits, integer, x.dtype))
