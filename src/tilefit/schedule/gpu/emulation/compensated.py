"""Numbers of about 44 bits, each the sum of two f32.

Nothing here counts on a fused multiply-add or an exact division, which Vulkan does not promise.
"""

from __future__ import annotations

from typing import NamedTuple

from tilefit.ir.dtypes import F32, U32
from tilefit.ir.scalar import Scalar, bitcast, const


class Sum(NamedTuple):
    head: Scalar
    tail: Scalar


def split(value: float) -> Sum:
    head = const(value, F32)
    return Sum(head, const(value - head.value, F32))


def exact_sum(large: Scalar, small: Scalar) -> Sum:
    """The first is zero, or has at least the exponent of the second."""
    head = large + small
    return Sum(head, small - (head - large))


def _halves(x: Scalar) -> tuple[Scalar, Scalar]:
    """Each has 12 bits, so their products are exact."""
    high = bitcast(bitcast(x, U32) & 0xFFFFF000, F32)
    return high, x - high


def exact_product(x: Scalar, y: Scalar) -> Sum:
    (a, b), (c, d), head = _halves(x), _halves(y), x * y
    return Sum(head, a * c - head + a * d + b * c + b * d)


def add(large: Sum, small: Sum) -> Sum:
    head, tail = exact_sum(large.head, small.head)
    return exact_sum(head, tail + (large.tail + small.tail))


def multiply(x: Sum, y: Sum) -> Sum:
    head, tail = exact_product(x.head, y.head)
    return exact_sum(head, tail + (x.head * y.tail + x.tail * y.head))


def divide(x: Scalar, y: Sum) -> Sum:
    head = x / y.head
    back = exact_product(head, y.head)
    return exact_sum(head, (x - back.head - back.tail - head * y.tail) / y.head)
