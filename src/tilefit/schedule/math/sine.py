"""Sine and cosine, with the angle reduced in f64. Only a large one takes the long way."""

from __future__ import annotations

import math
from functools import cache, reduce
from itertools import pairwise

from tilefit.ir.dtypes import F32, F64, I32, I64, U64
from tilefit.ir.kernel import Shuffle, Stack
from tilefit.ir.scalar import Scalar, apply, bitcast, cast, const, select
from tilefit.schedule.builder import KernelBuilder
from tilefit.schedule.math.elementary import nearest_multiple, polynomial

SINES = ("sin", "cos")
# π/2 in parts. All but the last have 33 bits, so their multiples are exact up to `_LARGE`.
_HALF_PI = {
    F32: (1.5707963267341256, 6.077100506506192e-11),
    F64: (1.5707963267341256, 6.077100506303966e-11, 2.0222662487959506e-21),
}
_LARGE = 2.0**20
_LIMB = 0xFFFFFFFF


@cache
def two_over_pi(bits: int) -> int:
    """Times `2**bits`, by Machin's formula."""
    one = 1 << bits + 32

    def arccot(x: int) -> int:
        return sum(
            (-1) ** n * (one // x ** (2 * n + 1) // (2 * n + 1)) for n in range(bits // 4 + 8)
        )

    return (one << bits) // (8 * arccot(5) - 2 * arccot(239))


def _window(exponent: Scalar) -> list[Scalar]:
    """The bits of 2/π that make neither whole turns nor too small a part of one, in six limbs.

    `exponent` is that of an f64, with its bias. The window is 2/π times its last place and 2**190.
    """
    shift, table = 2046 - exponent, two_over_pi(2046 - 1075 + 190)
    words: list[Scalar] = [const(table >> 64 * n & 2**64 - 1, U64) for n in range(35)]
    for step in (16, 8, 4, 2, 1):
        is_moved = apply("ne", shift & 64 * step, 0)
        words = [select(is_moved, b, a) for a, b in zip(words, words[step:], strict=False)]
    bits = shift & 63
    window = (low >> bits | high << 1 << 63 - bits for low, high in pairwise(words))
    return [limb for word in window for limb in (word & _LIMB, word >> 32)]


def _reduce_large(x: Scalar) -> tuple[Scalar, Scalar]:
    """The nearest count of quarter turns, and the angle that is left: Payne and Hanek's way."""
    bits = bitcast(abs(x), U64)
    window, turns = _window(bits >> 52), list[Scalar]([const(0, U64)] * 6)
    for place, digit in enumerate((bits & _LIMB, bits >> 32 & 0xFFFFF | 0x100000)):
        carry: Scalar = const(0, U64)
        for n in range(place, len(turns)):
            total = digit * window[n - place] + turns[n] + carry
            turns[n], carry = total & _LIMB, total >> 32
    *lower, top = (cast(limb, I64) for limb in turns[2:])
    quadrant = top + (1 << 29) >> 30
    limbs = top - (quadrant << 30), *reversed(lower)
    parts = (cast(limb, F64) * 2.0 ** (-30 - 32 * n) for n, limb in enumerate(limbs))
    rest = reduce(Scalar.__add__, parts) * (math.pi / 2)  # from the top, where they may cancel
    return select(x < 0, -quadrant, quadrant), select(x < 0, -rest, rest)


def _is_large(x: Scalar) -> Scalar:
    return (abs(x) > _LARGE) & (abs(x) < math.inf)


def _lanes(x: Scalar) -> list[Scalar]:
    return [Shuffle(x, (lane,)) for lane in range(x.lanes)] if x.lanes > 1 else [x]


def _any(mask: Scalar) -> Scalar:
    while mask.lanes > 1:
        half, count = (mask.lanes + 1) // 2, mask.lanes
        mask = Shuffle(mask, tuple(range(half))) | Shuffle(mask, tuple(range(count - half, count)))
    return mask


def _reduce(builder: KernelBuilder, x: Scalar) -> tuple[Scalar, Scalar]:
    x = builder.let("angle", x)
    near = cast(x, F64)
    count, turns = nearest_multiple(near, math.pi / 2)
    for part in _HALF_PI[x.dtype]:
        near = apply("fma", count, -part, near)
    quadrant = builder.let("quadrant", cast(turns, I32 if x.dtype is F32 else I64))
    rest = builder.let("reduced", cast(near, x.dtype))
    for _ in builder.when(_any(abs(x) > _LARGE)):
        # The lanes pass through the first in turn, which keeps this rare code short.
        for _lane in builder.loop("turn", x.lanes):
            first = builder.let("first_angle", cast(_lanes(x)[0], F64))
            exact = [builder.let("exact", value) for value in _reduce_large(first)]
            for register, new in zip((quadrant, rest, x), (*exact, first), strict=True):
                old, *others = _lanes(register)
                last = select(_is_large(first), cast(new, register.dtype), old)
                builder.assign(register, Stack((*others, last)) if others else last)
    return quadrant, rest


def sines(builder: KernelBuilder, x: Scalar) -> dict[str, Scalar]:
    """Both of `SINES`, which share their work."""
    terms = 5 if x.dtype is F32 else 9
    quadrant, rest = _reduce(builder, x)
    odd, even = ([(-1) ** n / math.factorial(2 * n + k) for n in range(terms)] for k in (1, 0))
    sin, cos = rest * polynomial(rest * rest, odd), polynomial(rest * rest, even)

    def sine(quadrant: Scalar) -> Scalar:
        result = select(apply("eq", quadrant & 1, 0), sin, cos)
        return select(apply("eq", quadrant & 2, 0), result, -result)

    return {"sin": sine(quadrant), "cos": sine(quadrant + 1)}
