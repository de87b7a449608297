"""Storage types as bit patterns, in 32-bit ops that every target has."""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import cache

import numpy as np

from tilefit.ir.dtypes import (
    BF16,
    BY_NAME,
    BY_NUMPY_NAME,
    F8E8M0,
    F32,
    I32,
    U32,
    Array,
    DType,
    Encoding,
)
from tilefit.ir.graph import Load
from tilefit.ir.scalar import (
    Apply,
    Const,
    Scalar,
    Within,
    apply,
    bitcast,
    cast,
    const,
    is_nan,
    select,
)
from tilefit.ir.serial import Argument

_FRACTION, _BIAS = 23, 127  # of f32
_INFINITY, _HALF_STEP = 0x7F800000, 0x400000


def widen(bits: Scalar, dtype: DType) -> Scalar:
    """`from_bits` as one op: a chip may have an instruction for it, and `narrow` undoes it."""
    return Apply(f"widen_{dtype}", (bits,), dtype.compute)


def narrow(value: Scalar, dtype: DType) -> Scalar:
    """`to_bits` as one op. What is only moved keeps its bits, where f32 would change a NaN's."""

    def bits(part: Scalar) -> Scalar:
        if isinstance(part, Const) and dtype.encoding:
            return const(_stored(part, dtype).view(dtype.bits.numpy).item(), dtype.bits)
        if isinstance(part, Apply) and part.op == f"widen_{dtype}":
            return part.operands[0]
        return Apply(f"narrow_{dtype}", (part,), dtype.bits)

    if dtype.encoding and any(is_stored(part, dtype) for part in moved(value, dtype)):
        return map_moved(value, dtype, bits, keep_roundings=False)
    while isinstance(value, Apply) and value.op == f"round_{dtype}":
        value = value.operands[0]
    return bits(value)


def narrowed_type(term: Apply) -> DType | None:
    """The type whose bits this term gives, if it is a `narrow`."""
    return BY_NAME[term.op.removeprefix("narrow_")] if term.op.startswith("narrow_") else None


def rounded(value: Scalar, dtype: DType) -> Scalar:
    """The value that a tensor of this narrow float type would hold."""
    if isinstance(value, Const):
        return const(float(_stored(value, dtype)), dtype)
    is_exact = isinstance(value, Apply) and value.op in (f"round_{dtype}", f"widen_{dtype}")
    return value if is_exact or isinstance(value, Argument) else cast(value, dtype)


def is_stored(value: Scalar, dtype: DType) -> bool:
    """Whether the value comes straight from bits of this type."""
    if isinstance(value, Load):
        return value.tensor.dtype is dtype
    return isinstance(value, Apply) and value.op == f"widen_{dtype}"


def _choices(value: Scalar, dtype: DType) -> tuple[Scalar, ...]:
    match value:
        case Apply("select", (_, *choices)):
            return tuple(choices)
        case Apply(op, operands) if op == f"round_{dtype}":
            return operands
        case Within(_, inside, fill):
            return inside, fill
    return ()


def moved(value: Scalar, dtype: DType) -> list[Scalar]:
    """The parts that can become the value as they are, through selects, guards and roundings."""
    met, parts = {value}, [value]
    for part in parts:
        new = [x for x in dict.fromkeys(_choices(part, dtype)) if x not in met]
        met.update(new)
        parts += new
    return [part for part in parts if not _choices(part, dtype)]


def map_moved(
    value: Scalar, dtype: DType, change: Callable[[Scalar], Scalar], *, keep_roundings: bool = True
) -> Scalar:
    """The value with each of its `moved` parts changed."""

    @cache
    def step(part: Scalar) -> Scalar:
        choices = list(map(step, _choices(part, dtype)))
        if not choices:
            return change(part)
        if isinstance(part, Within):
            return Within(part.bounds, *choices)
        assert isinstance(part, Apply)
        if part.op == "select":
            return select(part.operands[0], *choices)
        return rounded(choices[0], dtype) if keep_roundings else choices[0]

    return step(value)


def literal(element: np.generic) -> Scalar:
    """An array's element with every bit, which a `Const` would not keep of most NaNs."""
    dtype = BY_NUMPY_NAME[element.dtype.name]
    if not dtype.is_float or element == element:
        return const(element.item(), dtype)
    holder = BY_NAME[f"ui{8 * dtype.size}"]
    bits = np.array(element).view(holder.numpy).item()
    for plain in (const(math.nan, dtype), const(-math.nan, dtype)):
        if _stored(plain, dtype).view(holder.numpy) == bits:
            return plain
    return reinterpret(const(bits, holder), holder, dtype)


def _stored(value: Const, dtype: DType) -> Array:
    with np.errstate(all="ignore"):
        return np.array(value.value, value.dtype.numpy).astype(dtype.numpy)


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
    overflow = dtype.largest_code if code.specials == "none" else dtype.largest_code + 1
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
    if source.is_narrow:
        value = (narrow if source.is_float else to_bits)(value, source)
    bits = value if value.dtype is target.bits else bitcast(value, target.bits)
    if not target.encoding:
        return from_bits(bits, target) if target.is_narrow else bits
    return widen(bits & (1 << target.width) - 1 if target.width < 8 else bits, target)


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
