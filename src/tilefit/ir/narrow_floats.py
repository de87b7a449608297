"""f16 and bf16 as bit patterns, in ops that every target has."""

from __future__ import annotations

from tilefit.ir.dtypes import BF16, F32, I32, U16, U32, DType
from tilefit.ir.scalar import Apply, Scalar, bitcast, cast, is_nan, select


def widen(bits: Scalar, dtype: DType) -> Scalar:
    """`from_bits` as one op, for kernels: a chip may have an instruction for it."""
    return Apply(f"widen_{dtype}", (bits,), dtype.compute)


def narrow(value: Scalar, dtype: DType) -> Scalar:
    """`to_bits` as one op."""
    if isinstance(value, Apply) and value.op == f"round_{dtype}":
        value = value.operands[0]
    if isinstance(value, Apply) and value.op == f"widen_{dtype}":
        return value.operands[0]
    return Apply(f"narrow_{dtype}", (value,), U16)


def from_bits(bits: Scalar, dtype: DType) -> Scalar:
    wide = cast(bits, U32)
    if dtype is BF16:
        return bitcast(wide << 16, F32)
    magnitude = bitcast(wide & 0x7FFF, I32)
    rebiased = (magnitude << 13) + ((127 - 15) << 23)
    normal = bitcast(select(magnitude < 0x7C00, rebiased, rebiased | 0x7F800000), F32)
    value = select(magnitude < 0x400, cast(magnitude, F32) * 2.0**-24, normal)
    return bitcast(bitcast(value, U32) | (wide & 0x8000) << 16, F32)


def to_bits(value: Scalar, dtype: DType) -> Scalar:
    """Rounds to nearest, ties to even."""
    if isinstance(value, Apply) and value.op == f"round_{dtype}":
        value = value.operands[0]
    bits = bitcast(value, U32)
    if dtype is BF16:
        rounded = bits + 0x7FFF + (bits >> 16 & 1)
        return cast(select(is_nan(value), bits | 0x400000, rounded) >> 16, U16)
    size = abs(value)
    magnitude = bitcast(size, U32)
    normal = (magnitude - ((127 - 15) << 23) + 0xFFF + (magnitude >> 13 & 1)) >> 13
    # Adding 0.5 leaves the value in the low bits, counted in steps of the smallest f16.
    subnormal = bitcast(size + 0.5, U32) - 0x3F000000
    finite = select(size < 2.0**-14, subnormal, select(size < 65536.0, normal, 0x7C00))
    return cast(select(is_nan(value), 0x7E00, finite) | (bits >> 16 & 0x8000), U16)
