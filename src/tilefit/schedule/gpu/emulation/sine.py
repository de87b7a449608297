"""Sine and cosine of any f32, in 32-bit ops."""

from __future__ import annotations

import math
from itertools import pairwise

from tilefit.ir.dtypes import F32, I32, U32
from tilefit.ir.scalar import Scalar, apply, bitcast, cast, const, select
from tilefit.schedule.gpu.emulation import pairs
from tilefit.schedule.gpu.emulation.pairs import ZERO, Pair
from tilefit.schedule.math.compensated import Sum, exact_sum, multiply, split
from tilefit.schedule.math.elementary import polynomial
from tilefit.schedule.math.sine import two_over_pi

_TWO_OVER_PI = two_over_pi(198)  # the exponent of the largest f32 needs the lowest 96 bits


def _reduce(size: Scalar) -> tuple[Scalar, Sum]:
    """The nearest count of quarter turns, and the angle that is left. `size` is at least 1.

    This is Payne and Hanek's way: of 2/π, only the bits are used that make neither whole turns nor
    too small a part of one.
    """
    bits = bitcast(size, U32)
    mantissa, shift = bits & 0x7FFFFF | 0x800000, 254 - (bits >> 23)
    words: list[Scalar] = [const(_TWO_OVER_PI >> 32 * n & 0xFFFFFFFF, U32) for n in range(7)]
    for step in (2, 1):
        is_moved = apply("ne", shift & 32 * step, 0)
        words = [select(is_moved, b, a) for a, b in zip(words, words[step:], strict=False)]
    window = [pairs.shift_right(Pair(*x), shift & 31, False).low for x in pairwise(words)]
    turns = pairs.multiply(Pair(mantissa, ZERO), Pair(*window[1:]))
    low, high = pairs.add(turns, Pair(pairs.product(mantissa, window[0]).high, ZERO))
    quadrant = high + (1 << 29) >> 30
    high = high - (quadrant << 30)
    # The fraction has 62 bits, which are cut into three exact floats.
    first = cast(cast(high >> 8 << 8, I32), F32) * 2.0**-30
    second = cast((high & 0xFF) << 16 | low >> 16, F32) * 2.0**-46
    head, tail = exact_sum(first, second)
    fraction = exact_sum(head, tail + cast(low & 0xFFFF, F32) * 2.0**-62)
    return quadrant, multiply(fraction, split(math.pi / 2, F32))


def sine(x: Scalar, quarter_turns: int) -> Scalar:
    """The sine of an angle that many quarter turns larger, for 0 or 1 of them."""
    size = abs(x)
    quadrant, rest = _reduce(size)
    is_small = size < 1
    quadrant = select(is_small, 0, quadrant) + quarter_turns
    head, tail = select(is_small, size, rest.head), select(is_small, 0, rest.tail)
    square = head * head
    odd, even = ([(-1) ** n / math.factorial(2 * n + k) for n in range(6)] for k in (1, 0))
    sin = head + apply("fma", head * square, polynomial(square, odd[1:]), tail)
    near, lost = exact_sum(const(1, F32), square * -0.5)
    cos = near + apply("fma", square * square, polynomial(square, even[2:]), lost - head * tail)
    result = bitcast(select(apply("eq", quadrant & 1, 0), sin, cos), U32) ^ quadrant >> 1 << 31
    if quarter_turns == 0:
        result = result ^ bitcast(x, U32) & 1 << 31
    return select(size < math.inf, bitcast(result, F32), math.nan)
