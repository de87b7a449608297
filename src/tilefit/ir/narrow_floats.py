"""Storage types as bit patterns, in 32-bit ops that every target has."""

from __future__ import annotations

import math

from tilefit.ir.dtypes import BF16, F8E8M0, F32, I32, U32, DType, Encoding
from tilefit.ir.scalar import Apply, Scalar, apply, bitcast, cast, const, is_nan, select

_FRACTION, _BIAS = 23, 127  # of f32
_INFINITY, _HALF_STEP = 0x7F800000, 0x400000


def widen(bits: Scalar, dtype: DType) -> Scalar:
    """`from_bits` as one op, for kernels: a chip may have an instruction for it."""
    return Apply(f"widen_{dtype}", (bits,), dtype.compute)


def narrow(value: Scalar, dtype: DType) -> Scalar:
    """`to_bits` as one op."""
    if isinstance(value, Apply) and value.op == f"round_{dtype}":
        value = value.operands[0]
    if isinstance(value, Apply) and value.op == f"widen_{dtype}":
        return value.operands[0]
    return Apply(f"narrow_{dtype}", (value,), dtype.bits)


def from_bits(bits: Scalar, dtype: DType) -> Scalar:
    wide = cast(bits, U32)
    if dtype.encoding is None:
        return cast(wide, dtype)
    if dtype is BF16:
        return bitcast(wide << 16, F32)
    if dtype is F8E8M0:  # its two ends are the subnormal 2**-127 and a NaN
        is_end = apply("eq", wide, 0) | apply("eq", wide, 0xFF)
        return bitcast(wide << _FRACTION | select(is_end, const(_HALF_STEP, U32), 0), F32)
    code, sign = dtype.encoding, 1 << dtype.width - 1
    magnitude = bitcast(wide & sign - 1, I32)
    rebiased = (magnitude << _FRACTION - code.fraction) + (_BIAS - code.bias << _FRACTION)
    if code.specials in ("ieee", "nan"):
        rebiased = select(magnitude <= dtype.largest_code, rebiased, rebiased | _INFINITY)
    subnormal = cast(magnitude, F32) * _smallest(code)
    size = select(magnitude < 1 << code.fraction, subnormal, bitcast(rebiased, F32))
    value = bitcast(bitcast(size, U32) | (wide & sign) << 32 - dtype.width, F32)
    return select(apply("eq", wide, sign), math.nan, value) if code.specials == "zero" else value


def to_bits(value: Scalar, dtype: DType) -> Scalar:
    """Rounds to nearest, ties to even. Too large a value is infinity, else NaN, else the limit."""
    if dtype.encoding is None:
        return cast(cast(value, U32) & (1 << dtype.width) - 1, dtype.bits)
    if isinstance(value, Apply) and value.op == f"round_{dtype}":
        value = value.operands[0]
    bits = bitcast(value, U32)
    if dtype is BF16:
        rounded = bits + 0x7FFF + (bits >> 16 & 1)
        return cast(select(is_nan(value), bits | _HALF_STEP, rounded) >> 16, dtype.bits)
    if dtype is F8E8M0:  # ties go up, and it has neither zero nor a sign
        exponent = select(bits <= _HALF_STEP, 0, bits + _HALF_STEP >> _FRACTION)
        return cast(select(bits - 1 < _INFINITY, exponent, 0xFF), dtype.bits)
    code, sign_bit = dtype.encoding, 1 << dtype.width - 1
    overflow = dtype.largest_code + (code.specials != "none")
    magnitude = apply("min", _rounded_magnitude(abs(value), code), overflow)
    sign = bits >> 32 - dtype.width & sign_bit
    if code.specials == "ieee":
        magnitude = select(is_nan(value), overflow | 1 << code.fraction - 1, magnitude)
    elif code.specials == "none":
        magnitude = select(is_nan(value), 0, magnitude)
    elif code.specials == "zero":
        sign = select(apply("eq", magnitude, 0), 0, sign)
    return cast(magnitude | sign, dtype.bits)


def reinterpret(value: Scalar, source: DType, target: DType) -> Scalar:
    """The value of `target` that has the same bits. The types are equally wide."""
    bits = to_bits(value, source) if source.is_narrow else value
    bits = bits if bits.dtype is target.bits else bitcast(bits, target.bits)
    return from_bits(bits, target) if target.is_narrow else bits


def _smallest(code: Encoding) -> float:
    return 2.0 ** (1 - code.bias - code.fraction)


def _rounded_magnitude(size: Scalar, code: Encoding) -> Scalar:
    """The pattern that `size` would have if the exponent had no end."""
    bits, dropped = bitcast(size, U32), _FRACTION - code.fraction
    offset = (_BIAS - code.bias << _FRACTION) - (1 << dropped - 1) + 1
    normal = bits - offset + (bits >> dropped & 1) >> dropped
    # Adding this leaves the value in the low bits, counted in steps of the smallest one.
    magic = const(_smallest(code) * 2**_FRACTION, F32)
    subnormal = bitcast(size + magic, U32) - bitcast(magic, U32)
    return select(size < 2.0 ** (1 - code.bias), subnormal, normal)
