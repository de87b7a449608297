"""Bounds on scalars that are bytes, bit fields, or have been clamped."""

from __future__ import annotations

import math

from tilefit.ir.dtypes import F32, I32
from tilefit.ir.graph import Load
from tilefit.ir.scalar import Apply, Const, Scalar
from tilefit.ir.term import find

# From 2**23 to 2**24, an f32 is a whole number, and its bits count along with it.
WHOLE, WHOLE_BITS = 2**23, 0x4B000000
# A sum with this is rounded to a whole number, ties to even, which its low bits then hold.
MAGIC, MAGIC_BITS = 1.5 * WHOLE, 0x4B400000

Range = tuple[float, float]
_ANY = -math.inf, math.inf


def value_range(value: Scalar) -> Range:
    """The least and the greatest value. They are infinite if nothing is known."""
    low, high = _unwrapped(value)
    if isinstance(value, Const) or not value.dtype.is_integer:
        return low, high
    if value.dtype.lowest <= low and high <= value.dtype.highest:
        return low, high
    dtype = value.tensor.dtype if isinstance(value, Load) else value.dtype
    return (dtype.lowest, dtype.highest) if dtype.size == 1 else _ANY


def _unwrapped(value: Scalar) -> Range:
    """As if integers had no limits."""
    match value:
        case Const(number):
            return number, number
        case Apply("min" | "max" as op, (x, Const(c))):
            low, high = value_range(x)
            return (min(low, c), min(high, c)) if op == "min" else (max(low, c), max(high, c))
        case Apply("add", (x, Const(c))) if value.dtype is F32:
            low, high = value_range(x)
            if low + c > -(2**31) and high + c < 2**31:
                return math.floor(low + c), math.ceil(high + c)
        case Apply("bitcast", (x,)) if value.dtype is I32 and x.dtype is F32:
            low, high = value_range(x)
            if low >= WHOLE and high < 2 * WHOLE and not _may_read_nan(x):
                return low - WHOLE + WHOLE_BITS, high - WHOLE + WHOLE_BITS
        case Apply("and", (_, Const(mask))) if mask >= 0:
            return 0, mask
        case Apply("cast", (x,)) if x.dtype.is_integer and value.dtype.is_integer:
            return value_range(x)
        case Apply(op, (*_, x, y)) if value.dtype.is_integer:
            return _combined(op, value_range(x), value_range(y))
    return _ANY


def _combined(op: str, x: Range, y: Range) -> Range:
    if not all(map(math.isfinite, (*x, *y))):
        return _ANY
    (a, b), (c, d) = map(int, x), map(int, y)
    match op:
        case "add":
            return a + c, b + d
        case "sub":
            return a - d, b - c
        case "mul":
            corners = a * c, a * d, b * c, b * d
            return min(corners), max(corners)
        case "select":
            return min(a, c), max(b, d)
        case "or" if min(a, c) >= 0:
            return 0, (1 << max(b, d).bit_length()) - 1
        case "shl" if 0 <= c == d < 8:
            return a << c, b << c
        case "shr" if 0 <= c == d < 8:
            return a >> c, b >> c
    return _ANY


def _may_read_nan(value: Scalar) -> bool:
    return any(x.dtype.is_float and x.tensor.data is None for x in find(Load, value))
