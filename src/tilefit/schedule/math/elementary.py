"""Elementary functions in ops that every target has. They have no branches, so they vectorise.

The f32 coefficients are minimax fits. f64 uses longer series.
"""

from __future__ import annotations

import math
from collections.abc import Sequence

from tilefit.ir.dtypes import F32, F64, I32, I64
from tilefit.ir.scalar import Scalar, apply, bitcast, cast, const, select
from tilefit.ops.scalars.formulas import clip

_INTEGER = {F32: I32, F64: I64}
_FRACTION_BITS = {F32: 23, F64: 52}
_BIAS = {F32: 127, F64: 1023}
# ln 2 in two parts, the first so short that its small multiples are exact.
_LN2 = {
    F32: (0.693359375, -2.1219444005469057e-4),
    F64: (0.6931471803691238, 1.9082149292705877e-10),
}

_EXP_TAIL = {  # (exp(r) - 1 - r) / r², for |r| <= ln(2) / 2
    F32: [0.5, 0.16666577, 0.0416665542, 0.00836317853, 0.00139262326],
    F64: [1 / math.factorial(n) for n in range(2, 14)],
}
_TANH = (
    [1.0, 0.133797177, 0.00349403427, 2.05834772e-05, 1.33190673e-08],
    [1.0, 0.467130329, 0.025871072, 0.000328309239, 7.76201734e-07],
)
_ERF = (
    [1.12837915, 0.190407301, 0.0527488387, 0.00376565434, 0.000284883842, 2.05008437e-06],
    [1.0, 0.502076817, 0.114109461, 0.014969291, 0.00116254511, 3.80917435e-05],
)
_SCALED_ERFC = [  # erfc(x) exp(x²), in powers of (x - 3) / (x + 3), for 0.5 <= x <= 6
    0.17900115118138996, -0.3262335600430372, 0.24560380171233034, -0.1501159365007762,
    0.07166583719803825, -0.024392499318644647, 0.00426913633030078, 0.0007077464341732944,
    -0.0005970619006496577, 4.5255450137204264e-05, 6.405619751562886e-05, -1.286250964392893e-05,
    -7.978617409848513e-06, 2.1309688021902763e-06, 1.2720098781727768e-06,
    -3.0148123408224923e-07, -2.9858079203052165e-07, -5.746921306443855e-08,
]  # fmt: skip


def _fma(a: Scalar, b: Scalar | float, c: Scalar | float) -> Scalar:
    return apply("fma", a, b, c)


def polynomial(x: Scalar, coefficients: Sequence[float]) -> Scalar:
    result: Scalar = const(coefficients[-1], x.dtype)
    for coefficient in reversed(coefficients[:-1]):
        result = _fma(result, x, coefficient)
    return result


def with_sign(magnitude: Scalar, sign: Scalar) -> Scalar:
    integer = _INTEGER[sign.dtype]
    sign_bit = bitcast(sign, integer) & integer.lowest
    return bitcast(bitcast(magnitude, integer) | sign_bit, sign.dtype)


def nearest_multiple(x: Scalar, unit: float) -> tuple[Scalar, Scalar]:
    """`round(x / unit)` as a float and as an integer, from the low bits of a large sum."""
    magic = const(1.5 * 2.0 ** _FRACTION_BITS[x.dtype], x.dtype)
    shifted, integer = _fma(x, 1 / unit, magic), _INTEGER[x.dtype]
    return shifted - magic, bitcast(shifted, integer) - bitcast(magic, integer)


def _exp_parts(x: Scalar) -> tuple[Scalar, Scalar]:
    """`exp(x)` is `(1 + first) * 2 ** second`."""
    count, exponent = nearest_multiple(x, math.log(2))
    return _exp_fraction(x, count), exponent


def _exp_fraction(x: Scalar, count: Scalar) -> Scalar:
    high, low = _LN2[x.dtype]
    rest = _fma(count, -low, _fma(count, -high, x))
    return _fma(rest * rest, polynomial(rest, _EXP_TAIL[x.dtype]), rest)


def power_of_two(exponent: Scalar) -> Scalar:
    dtype = F32 if exponent.dtype is I32 else F64
    return bitcast(exponent + _BIAS[dtype] << _FRACTION_BITS[dtype], dtype)


def exp(x: Scalar) -> Scalar:
    least, most = (-104.0, 89.0) if x.dtype is F32 else (-746.0, 710.0)
    # Masked attention scores end here. Underflowing to zero is slow on some CPUs, so skip it.
    vanishes = x < least
    fraction, exponent = _exp_parts(select(vanishes, 0, apply("min", x, most)))
    half = power_of_two(exponent >> 1)  # in two steps, to reach both ends of the range
    return select(
        vanishes, 0, _fma(fraction, half, half) * power_of_two(exponent - (exponent >> 1))
    )


def one_plus_exp(x: Scalar) -> Scalar:
    """For an f32, as in a sigmoid. The 1 hides small powers, so one step of scaling is enough."""
    x, bits = clip(x, -20, 89), _FRACTION_BITS[F32]
    magic = 1.5 * 2.0**bits + _BIAS[F32] - 1  # the low bits of a sum with it are an exponent
    shifted = _fma(x, 1 / math.log(2), magic)
    half = bitcast(bitcast(shifted, I32) << bits, F32)
    return _fma(_fma(_exp_fraction(x, shifted - magic), half, half), 2, 1)


def exp_of_negative(x: Scalar, halvings: Scalar) -> Scalar:
    """`exp(x) / 2**halvings` for an f32 up to 0, as in a softmax. What would be subnormal is 0."""
    fraction, exponent = _exp_parts(x)
    scale = bitcast(exponent + (_BIAS[F32] - halvings) << _FRACTION_BITS[F32], F32)
    least = cast(halvings, F32) * math.log(2) - 87.3
    return select(x < least, 0, _fma(fraction, scale, scale))


def log_parts(x: Scalar) -> tuple[Scalar, Scalar]:
    """A positive `x` is `first * 2 ** second`, with the first as near to 1 as can be."""
    dtype, integer, bits = x.dtype, _INTEGER[x.dtype], _FRACTION_BITS[x.dtype]
    is_subnormal = x < 2.0 ** (1 - _BIAS[dtype])
    pattern = bitcast(select(is_subnormal, x * 2.0**bits, x), integer)
    exponent = pattern - bitcast(const(math.sqrt(0.5), dtype), integer) >> bits
    mantissa = bitcast(pattern - (exponent << bits), dtype)
    count = cast(cast(exponent, I32), dtype) - select(is_subnormal, const(bits, dtype), 0)
    return mantissa, count


def log(x: Scalar) -> Scalar:
    dtype, (mantissa, count) = x.dtype, log_parts(x)
    ratio = (mantissa - 1) / (mantissa + 1)
    series = [2 / (2 * n + 1) for n in range(5 if dtype is F32 else 11)]
    high, low = _LN2[dtype]
    result = _fma(count, high, _fma(count, low, ratio * polynomial(ratio * ratio, series)))
    result = select(x < math.inf, result, x)
    return select(x <= 0, select(x < 0, const(math.nan, dtype), -math.inf), result)


def _saturating_ratio(x: Scalar, limit: float, fit: tuple[list[float], list[float]]) -> Scalar:
    """At the limit the fit exceeds 1 by 14 ULPs, so however it rounds, it is clipped to 1."""
    x = clip(x, -limit, limit)
    return clip(x * polynomial(x * x, fit[0]) / polynomial(x * x, fit[1]), -1, 1)


def tanh(x: Scalar) -> Scalar:
    if x.dtype is F32:
        return _saturating_ratio(x, 10, _TANH)
    fraction, exponent = _exp_parts(2 * apply("min", abs(x), 20))
    scale = power_of_two(exponent)
    grown = _fma(fraction, scale, scale - 1)
    return with_sign(grown / (grown + 2), x)


def erf(x: Scalar) -> Scalar:
    if x.dtype is F32:
        return _saturating_ratio(x, 4.2, _ERF)
    size = apply("min", abs(x), 6)
    series = [(-1) ** n / (math.factorial(n) * (2 * n + 1)) for n in range(13)]
    near = size * (2 / math.sqrt(math.pi)) * polynomial(size * size, series)
    far = 1 - exp(-size * size) * polynomial((size - 3) / (size + 3), _SCALED_ERFC)
    return with_sign(select(size < 0.5, near, far), x)
