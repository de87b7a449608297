"""Powers, exact where the type holds the result.

The logarithm needs more bits than the result has, since its error is multiplied.
"""

from __future__ import annotations

import math
from fractions import Fraction

from tilefit.ir.dtypes import F32, F64
from tilefit.ir.scalar import Scalar, apply, cast, const, select
from tilefit.schedule.math import elementary
from tilefit.schedule.math.compensated import Sum, add, divide, exact_sum, multiply, single, split
from tilefit.schedule.math.elementary import polynomial, power_of_two, with_sign

_LN2 = sum((Fraction(2, n * 3**n) for n in range(1, 80, 2)), Fraction())  # 2 atanh(1 / 3)
_LOG_TERMS, _EXP_TERMS = {F32: 7, F64: 14}, {F32: 9, F64: 15}
_BEYOND_RANGE = {F32: 110, F64: 760}  # of exp, in either direction


def _log(x: Scalar) -> Sum:
    dtype, (mantissa, count) = x.dtype, elementary.log_parts(x)
    ratio = divide(mantissa - 1, exact_sum(const(1, dtype), mantissa))
    square, terms = multiply(ratio, ratio), range(2, _LOG_TERMS[dtype])
    late = square.head * polynomial(square.head, [2 / (2 * n + 1) for n in terms])
    series = multiply(square, add(split(Fraction(2, 3), dtype), single(late)))
    series = add(split(2, dtype), series)
    return add(multiply(single(count), split(_LN2, dtype)), multiply(ratio, series))


def _exp(x: Sum) -> Scalar:
    dtype, (count, exponent) = x.head.dtype, elementary.nearest_multiple(x.head, math.log(2))
    whole, terms = multiply(single(count), split(_LN2, dtype)), range(2, _EXP_TERMS[dtype])
    head, tail = exact_sum(x.head - whole.head, x.tail - whole.tail)
    late = head * head * polynomial(head, [1 / math.factorial(n) for n in terms])
    near, lost = exact_sum(const(1, dtype), head)
    result = near + (apply("fma", tail, near, lost) + late)
    return result * power_of_two(exponent >> 1) * power_of_two(exponent - (exponent >> 1))


def compensated_power(x: Scalar, y: Scalar) -> Scalar:
    """In ops of its own type."""
    size = abs(x)
    log = _log(size)
    rough = y * select(size < math.inf, select(size > 0, log.head, -math.inf), size)
    extreme = select(rough < 0, 0, rough * math.inf)
    result = _exp(multiply(single(y), log))
    return _signed(x, y, select(abs(rough) < _BEYOND_RANGE[x.dtype], result, extreme))


def power(x: Scalar, y: Scalar) -> Scalar:
    if x.dtype is F64:
        return compensated_power(x, y)
    size = elementary.exp(cast(y, F64) * elementary.log(cast(abs(x), F64)))
    return _signed(x, y, cast(size, F32))


def _signed(x: Scalar, y: Scalar, size: Scalar) -> Scalar:
    """`x ** y`, given `abs(x) ** y` as the size."""
    is_whole = apply("eq", apply("floor", y), y)
    is_odd = is_whole & apply("ne", apply("floor", y * 0.5), y * 0.5)
    result = select(is_odd, with_sign(size, x), size)
    result = select((x < 0) & (x > -math.inf) & ~is_whole, math.nan, result)
    is_one = (
        apply("eq", y, 0) | apply("eq", x, 1) | apply("eq", x, -1) & apply("eq", abs(y), math.inf)
    )
    return select(is_one, 1, result)
