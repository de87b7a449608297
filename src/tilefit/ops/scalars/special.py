"""The gamma function's kin, the inverse of `erf`, and a Bessel function."""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import cache
from statistics import NormalDist

import numpy as np

from tilefit.ir.dtypes import F64
from tilefit.ir.scalar import Scalar, apply, const, select
from tilefit.ops.scalars.formulas import clip, copy_sign, is_infinite

_BERNOULLI = (1 / 6, -1 / 30, 1 / 42, -1 / 30, 5 / 66, -691 / 2730, 7 / 6, -3617 / 510)  # B2, B4...
_SHIFT = 9  # from here on, the series with those numbers are exact to an f64's last digits


def _in_inverse_squares(x: Scalar, coefficients: list[float]) -> Scalar:
    """The sum of `coefficients[k] / x ** (2 * k)`."""
    total: Scalar = const(0, x.dtype)
    for coefficient in reversed(coefficients if x.dtype is F64 else coefficients[:3]):
        total = total / (x * x) + coefficient
    return total


def _angle(x: Scalar) -> Scalar:
    """`pi * x`, less whole half turns."""
    return (x - apply("round", x)) * math.pi


def _is_pole(x: Scalar) -> Scalar:
    return (x <= 0) & apply("eq", x, apply("floor", x))


def lgamma(x: Scalar) -> Scalar:
    """Stirling's series, after steps up to where that converges, and a reflection below 0."""
    y = select(x < 0, 1 - x, x)
    far, steps = select(y < _SHIFT, y + _SHIFT, y), y
    for step in range(1, _SHIFT):
        steps *= y + step
    terms = [b / (2 * k * (2 * k - 1)) for k, b in enumerate(_BERNOULLI, 1)]
    value = (far - 0.5) * (apply("log", far) - 1) + (math.log(2 * math.pi) - 1) / 2
    value += _in_inverse_squares(far, terms) / far - select(y < _SHIFT, apply("log", steps), 0)
    value = select(apply("eq", (y - 1) * (y - 2), 0), 0, value)
    reflected = math.log(math.pi) - apply("log", abs(apply("sin", _angle(x)))) - value
    return select(is_infinite(x), math.inf, select(x < 0, reflected, value))


def digamma(x: Scalar) -> Scalar:
    y = select(x < 0, 1 - x, x)
    far, terms = y + _SHIFT, [b / (2 * k) for k, b in enumerate(_BERNOULLI, 1)]
    value = apply("log", far) - (0.5 + _in_inverse_squares(far, terms) / far) / far
    for step in reversed(range(_SHIFT)):
        value -= 1 / (y + step)
    reflected = value - math.pi * apply("cos", _angle(x)) / apply("sin", _angle(x))
    return select(_is_pole(x), math.nan, select(x < 0, reflected, value))


def zeta(s: Scalar, q: Scalar) -> Scalar:
    """Hurwitz's, by the formula of Euler and Maclaurin. `q` must be above -1 for full precision."""
    far = q + (_SHIFT + 1)
    tail, factor = far / (s - 1) + 0.5, s / far
    for k, bernoulli in enumerate(_BERNOULLI, 1):
        tail += factor * (bernoulli / math.factorial(2 * k))
        factor *= (s + (2 * k - 1)) * (s + 2 * k) / (far * far)
    power = apply("pow", far, -s)
    total = select(apply("eq", power, 0), 0, tail * power)
    for step in reversed(range(_SHIFT + 1)):
        total += apply("pow", q + step, -s)
    return select(s < 1, math.nan, select(apply("eq", s, 1), math.inf, total))


def polygamma(order: Scalar, x: Scalar) -> Scalar:
    is_even = apply("eq", apply("floor", order * 0.5) * 2, order)
    size = apply("round", apply("exp", lgamma(order + 1))) * zeta(order + 1, x)
    value = select(apply("eq", order, 0), digamma(x), select(is_even, -size, size))
    return select((order < 0) | apply("ne", order, apply("floor", order)), math.nan, value)


@cache
def _series(function: Callable[[float], float], end: float, degree: int) -> list[float]:
    fit = np.polynomial.Chebyshev.interpolate(np.vectorize(function), degree, (0, end))
    return list(map(float, fit.coef))


def _fitted(function: Callable[[float], float], x: Scalar, end: float, degree: int) -> Scalar:
    """A smooth function from 0 to `end`, as a sum of Chebyshev's polynomials (Clenshaw)."""
    first, *rest = _series(function, end, degree)
    twice = x * (4 / end) - 2
    newer: Scalar = const(0, x.dtype)
    older = newer
    for coefficient in reversed(rest):
        newer, older = twice * newer + (coefficient - older), newer
    return twice * 0.5 * newer + (first - older)


def _erf_inverse_ratio(root: float) -> float:
    """`erf_inverse(x) / x`, where `root² = -log(1 - x²)`."""
    x = math.sqrt(-math.expm1(-root * root))
    y = -NormalDist().inv_cdf(math.exp(-root * root) / (1 + x) / 2) / math.sqrt(2)
    if x < 0.5:  # a step of Newton's regains the digits that the tail has lost
        y -= (math.erf(y) - x) * math.exp(y * y) * math.sqrt(math.pi) / 2
    return y / x


def erf_inverse(x: Scalar) -> Scalar:
    root = apply("sqrt", abs(apply("log", (1 - x) * (1 + x))))
    end, degree = (6.1, 64) if x.dtype is F64 else (4.0, 22)
    ratio = _fitted(_erf_inverse_ratio, root, end, degree)
    return x * select(apply("eq", abs(x), 1), math.inf, ratio)


def _bessel_ratio(part: float) -> float:
    """`bessel_i1e(x) (1 + x)^1.5 / x`, where `part = x / (x + 8)`, from an integral over a turn."""
    x = 8 * part / (1 - part)
    angles = np.linspace(0, math.pi, 1 << 13, endpoint=False)
    terms = np.exp(-2 * x * np.sin(angles / 2) ** 2) * np.sin(angles) ** 2
    return float(terms.mean() * (1 + x) ** 1.5)


def bessel_i1e(x: Scalar) -> Scalar:
    """`exp(-|x|)` times the modified Bessel function of order 1."""
    size = clip(abs(x), 0, 1e30)
    ratio = _fitted(_bessel_ratio, size / (size + 8), 1, 48 if x.dtype is F64 else 24)
    return copy_sign(ratio * (size / (1 + size)) / apply("sqrt", 1 + abs(x)), x)
