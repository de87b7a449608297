"""Powers in f32 ops. The logarithm needs more than 24 bits, since its error is multiplied."""

from __future__ import annotations

import math

from tilefit.ir.dtypes import F32
from tilefit.ir.scalar import Scalar, apply, const, select
from tilefit.schedule import elementary
from tilefit.schedule.elementary import polynomial, power_of_two
from tilefit.schedule.gpu.emulation.compensated import Sum, add, divide, exact_sum, multiply, split

_ZERO, _ONE = const(0, F32), const(1, F32)
_LN2 = split(math.log(2))
_BEYOND_RANGE = 110  # of exp, in either direction


def _log(x: Scalar) -> Sum:
    mantissa, count = elementary.log_parts(x)
    ratio = divide(mantissa - 1, exact_sum(_ONE, mantissa))
    square = multiply(ratio, ratio)
    late = square.head * polynomial(square.head, [2 / (2 * n + 1) for n in range(2, 7)])
    series = add(split(2), multiply(square, add(split(2 / 3), Sum(late, _ZERO))))
    return add(multiply(Sum(count, _ZERO), _LN2), multiply(ratio, series))


def _exp(x: Sum) -> Scalar:
    count, exponent = elementary.nearest_multiple(x.head, math.log(2))
    whole = multiply(Sum(count, _ZERO), _LN2)
    head, tail = exact_sum(x.head - whole.head, x.tail - whole.tail)
    late = head * head * polynomial(head, [1 / math.factorial(n) for n in range(2, 9)])
    near, lost = exact_sum(_ONE, head)
    result = near + (apply("fma", tail, near, lost) + late)
    return result * power_of_two(exponent >> 1) * power_of_two(exponent - (exponent >> 1))


def power(x: Scalar, y: Scalar) -> Scalar:
    size = abs(x)
    log = _log(size)
    rough = y * select(size < math.inf, select(size > 0, log.head, -math.inf), size)
    extreme = select(rough < 0, 0, rough * math.inf)
    result = select(abs(rough) < _BEYOND_RANGE, _exp(multiply(Sum(y, _ZERO), log)), extreme)
    return elementary.signed_power(x, y, result)
