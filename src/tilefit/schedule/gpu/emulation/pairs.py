"""64-bit integers as pairs of ui32 words.

Constants fold as terms are built, so a high word that is zero, or only a sign, costs little.
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from tilefit.ir import semantics
from tilefit.ir.dtypes import BOOL, F32, I32, U32, DType
from tilefit.ir.scalar import Apply, Const, Operand, Scalar, apply, bitcast, cast, const, select

ZERO = const(0, U32)
_WORD = 2.0**32


class Pair(NamedTuple):
    low: Scalar
    high: Scalar


def constant(value: int) -> Pair:
    return Pair(const(value & 0xFFFFFFFF, U32), const(value >> 32 & 0xFFFFFFFF, U32))


def _folded(term: Scalar) -> Scalar:
    if isinstance(term, Apply):
        known = [x for x in term.operands if isinstance(x, Const)]
        if len(known) == len(term.operands):
            arrays = [np.array(x.value, x.dtype.numpy) for x in known]
            return const(semantics.apply(term.op, arrays, term.dtype).item(), term.dtype)
    return term


def word(op: str, left: Scalar, right: Operand) -> Scalar:
    """An op on integers or truth values, simplified."""
    term = _folded(apply(op, left, right))
    if not isinstance(term, Apply):
        return term
    x, y = term.operands
    if x is y and op in ("lt", "le", "eq", "ne"):
        return const(op in ("le", "eq"), BOOL)
    if isinstance(x, Const) and op in ("add", "mul", "and", "or", "xor"):
        x, y = y, x
    if isinstance(y, Const):
        neutral = {"mul": 1, "and": y.dtype.highest}.get(op, 0)
        if y.value == neutral and op in ("add", "sub", "mul", "and", "or", "xor", "shl", "shr"):
            return x
        if y.value == 0 and op in ("mul", "and"):
            return y
        if y is ZERO and op == "lt":
            return const(False, BOOL)
    return x if x is ZERO and op in ("shl", "shr") else term


def convert(value: Scalar, dtype: DType) -> Scalar:
    is_between_words = value.dtype in (I32, U32) and dtype in (I32, U32)
    if is_between_words and isinstance(value, Apply) and value.op == "cast":
        (source,) = value.operands
        value = source if source.dtype in (I32, U32) else value
    return _folded(cast(value, dtype))


def choose(condition: Scalar, if_true: Pair, if_false: Pair) -> Pair:
    if _is_short(if_true) and _is_short(if_false) and if_true.high is not if_false.high:
        return extended(select(condition, if_true.low, if_false.low))
    words = zip(if_true, if_false, strict=True)
    return Pair(*(a if a is b else select(condition, a, b) for a, b in words))


def _shift_signed(value: Scalar, count: Operand) -> Scalar:
    count = convert(count, I32) if isinstance(count, Scalar) else count
    return convert(word("shr", convert(value, I32), count), U32)


def extended(low: Scalar) -> Pair:
    """The signed word, widened."""
    return Pair(low, _shift_signed(low, 31))


def _is_short(x: Pair) -> bool:
    return x == extended(x.low)


def bitwise(op: str, x: Pair, y: Pair) -> Pair:
    return Pair(word(op, x.low, y.low), word(op, x.high, y.high))


def add(x: Pair, y: Pair) -> Pair:
    low = word("add", x.low, y.low)
    carry = convert(word("lt", low, x.low), U32)
    return Pair(low, word("add", word("add", x.high, y.high), carry))


def subtract(x: Pair, y: Pair) -> Pair:
    borrow = convert(word("lt", x.low, y.low), U32)
    return Pair(word("sub", x.low, y.low), word("sub", word("sub", x.high, y.high), borrow))


def negate(x: Pair) -> Pair:
    return subtract(constant(0), x)


def is_negative(x: Pair) -> Scalar:
    return word("lt", convert(x.high, I32), 0)


def magnitude(x: Pair) -> Pair:
    size = choose(is_negative(x), negate(x), x)
    return Pair(size.low, ZERO) if _is_short(x) else size


def product(x: Scalar, y: Scalar) -> Pair:
    """Of two words, from their halves."""
    (a, b), (c, d) = ((word("and", z, 0xFFFF), word("shr", z, 16)) for z in (x, y))
    first = word("add", word("mul", b, c), word("shr", word("mul", a, c), 16))
    second = word("add", word("mul", a, d), word("and", first, 0xFFFF))
    carried = word("add", word("shr", first, 16), word("shr", second, 16))
    return Pair(word("mul", x, y), word("add", word("mul", b, d), carried))


def multiply(x: Pair, y: Pair) -> Pair:
    low, high = product(x.low, y.low)
    crossed = word("add", word("mul", x.low, y.high), word("mul", x.high, y.low))
    return Pair(low, word("add", high, crossed))


def equal(x: Pair, y: Pair) -> Scalar:
    lows = word("eq", x.low, y.low)
    return lows if _is_short(x) and _is_short(y) else word("and", lows, word("eq", x.high, y.high))


def less(x: Pair, y: Pair, is_signed: bool) -> Scalar:
    top = I32 if is_signed else U32
    if _is_short(x) and _is_short(y):
        return word("lt", convert(x.low, top), convert(y.low, top))
    by_low = word("and", word("eq", x.high, y.high), word("lt", x.low, y.low))
    return word("or", word("lt", convert(x.high, top), convert(y.high, top)), by_low)


def _counts(count: Scalar) -> tuple[Scalar, Scalar, Scalar]:
    """Whether a whole word moves; the bits that move besides; and 31 less those."""
    bits = word("and", count, 31)
    return word("ne", word("and", count, 32), 0), bits, word("xor", bits, 31)


def shift_left(x: Pair, count: Scalar) -> Pair:
    is_far, bits, rest = _counts(count)
    low, crossing = word("shl", x.low, bits), word("shr", word("shr", x.low, 1), rest)
    high = word("or", word("shl", x.high, bits), crossing)
    return choose(is_far, Pair(ZERO, low), Pair(low, high))


def shift_right(x: Pair, count: Scalar, is_signed: bool) -> Pair:
    is_far, bits, rest = _counts(count)
    low = word("or", word("shr", x.low, bits), word("shl", word("shl", x.high, 1), rest))
    high = _shift_signed(x.high, bits) if is_signed else word("shr", x.high, bits)
    return choose(is_far, extended(high) if is_signed else Pair(high, ZERO), Pair(low, high))


def to_float(x: Pair, is_signed: bool) -> Scalar:
    """Rounded once: the top word is converted, with a last bit set if any below it was."""
    if _is_short(x) and is_signed:
        return convert(convert(x.low, I32), F32)
    if x.high is ZERO:
        return convert(x.low, F32)
    size = magnitude(x) if is_signed else x
    exponent = bitcast(cast(size.high, F32), U32) >> 23
    length = apply("min", apply("max", exponent, 126) - 126, 32)  # of the high word, or one more
    top = shift_right(size, length, False).low
    is_inexact = apply("ne", shift_left(Pair(top, ZERO), length).low, size.low)
    result = cast(top | cast(is_inexact, U32), F32) * bitcast(length + 127 << 23, F32)
    return select(is_negative(x), -result, result) if is_signed else result


def from_float(x: Scalar, dtype: DType) -> Pair:
    size = abs(x)
    high = apply("floor", size * (1 / _WORD))
    result = Pair(cast(size - high * _WORD, U32), cast(high, U32))
    if dtype.kind == "signed":
        result = choose(x < 0, negate(result), result)
    result = choose(x <= dtype.lowest, constant(int(dtype.lowest)), result)
    return choose(x >= dtype.highest, constant(int(dtype.highest)), result)
