"""Casts to a narrower float, in each of IEEE 754's rounding modes."""

from __future__ import annotations

import math
from enum import Enum, auto

from tilefit.ir.dtypes import F8E8M0, F32, F64, U32, DType
from tilefit.ir.narrow_floats import narrow, widen
from tilefit.ir.scalar import Scalar, apply, bitcast, cast, select

_MAGNITUDE, _INFINITY = 0x7FFFFFFF, 0x7F800000  # of f32


class Rounding(Enum):
    TO_NEAREST_EVEN = auto()
    DOWNWARD = auto()
    UPWARD = auto()
    TOWARD_ZERO = auto()
    TO_NEAREST_AWAY = auto()


def round_to(x: Scalar, dtype: DType, mode: Rounding) -> Scalar:
    """Rounds once. A mode that leads towards zero gives the largest number for a larger one."""
    if x.dtype is F64 and dtype is not F64:
        if dtype is F32:
            return _to_f32(x, mode)
        # An odd last bit stands for all that f32 drops, so the second rounding still sees it.
        bits, is_inexact = _truncated(x)
        x = bitcast(bits | cast(is_inexact, U32), F32)
    if not dtype.is_narrow or mode is Rounding.TO_NEAREST_EVEN:
        return cast(x, dtype)
    if mode is Rounding.TO_NEAREST_AWAY and dtype is F8E8M0:
        return cast(x, dtype)  # it has no even numbers, so its ties go up anyway
    # Sizes are compared as integers, since a GPU may take a subnormal for zero.
    bits = bitcast(x, U32)
    size = bits & _MAGNITUDE
    if mode is Rounding.TO_NEAREST_AWAY:
        chosen = size | 1  # this moves a tie outwards, and nothing else far enough to matter
    else:
        chosen = _neighbour(size, dtype, _leads_outwards(bits, mode))
    is_number = (size > 0) & (size < _INFINITY)
    return cast(select(is_number, bitcast(chosen | bits & _MAGNITUDE + 1, F32), x), dtype)


def _leads_outwards(bits: Scalar, mode: Rounding) -> Scalar | None:
    """Whether a directed mode leads away from zero for this f32; None if it never does."""
    if mode is Rounding.TOWARD_ZERO:
        return None
    return bits > _MAGNITUDE if mode is Rounding.DOWNWARD else bits <= _MAGNITUDE


def _neighbour(size: Scalar, dtype: DType, outwards: Scalar | None) -> Scalar:
    """The bits of an f32 size, moved to the next number of `dtype` inwards, or else outwards."""

    def size_of(code: Scalar) -> Scalar:
        return bitcast(widen(cast(code, dtype.bits), dtype), U32)

    largest = int(F32.numpy.type(dtype.largest).view(U32.numpy))
    code = cast(narrow(bitcast(apply("min", size, largest), F32), dtype), U32)
    below = code - cast((size_of(code) > size) & (code > 0), U32)
    if outwards is None:
        return size_of(below)
    above = code + cast(size_of(code) < size, U32)
    outer = select(above > dtype.largest_code, _INFINITY, size_of(above))
    return select(outwards, outer, size_of(below))


def _truncated(x: Scalar) -> tuple[Scalar, Scalar]:
    """The bits of an f64 that is rounded towards zero to an f32, and whether that changes it."""
    nearest = cast(x, F32)
    size, own = abs(cast(nearest, F64)), abs(x)
    return bitcast(nearest, U32) - cast(size > own, U32), (size < own) | (size > own)


def _to_f32(x: Scalar, mode: Rounding) -> Scalar:
    if mode is Rounding.TO_NEAREST_EVEN:
        return cast(x, F32)
    bits, is_inexact = _truncated(x)
    if mode is Rounding.TO_NEAREST_AWAY:
        inner, outer = (cast(bitcast(each, F32), F64) for each in (bits, bits + 1))
        is_tie = apply("eq", (inner + outer) * 0.5, x) & (abs(x) < math.inf)
        return select(is_tie, bitcast(bits + 1, F32), cast(x, F32))
    outwards = _leads_outwards(bits, mode)
    return bitcast(bits if outwards is None else bits + cast(is_inexact & outwards, U32), F32)
