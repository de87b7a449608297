"""Numbers of nearly twice a type's precision, each the sum of two floats.

Nothing here counts on a fused multiply-add or an exact division, which not every target promises.
"""

from __future__ import annotations

from fractions import Fraction
from typing import NamedTuple

from tilefit.ir.dtypes import F32, F64, U32, U64, DType
from tilefit.ir.scalar import Scalar, bitcast, const

_HIGH_HALF = {F32: (U32, 0xFFFFF000), F64: (U64, 0xFFFFFFFF_F8000000)}


class Sum(NamedTuple):
    head: Scalar
    tail: Scalar


def split(value: float | Fraction, dtype: DType) -> Sum:
    head = const(float(value), dtype)
    return Sum(head, const(float(Fraction(value) - Fraction(head.value)), dtype))


def single(x: Scalar) -> Sum:
    return Sum(x, const(0, x.dtype))


def exact_sum(large: Scalar, small: Scalar) -> Sum:
    """The first is zero, or has at least the exponent of the second."""
    head = large + small
    return Sum(head, small - (head - large))


def _halves(x: Scalar) -> tuple[Scalar, Scalar]:
    """Each has half the bits, so their products are exact, but for the last bit of the least."""
    word, mask = _HIGH_HALF[x.dtype]
    high = bitcast(bitcast(x, word) & mask, x.dtype)
    return high, x - high


def excess(x: Scalar, y: Scalar, near: Scalar) -> Scalar:
    """`x * y - near`, where the two all but cancel."""
    (a, b), (c, d) = _halves(x), _halves(y)
    return a * c - near + a * d + b * c + b * d


def exact_product(x: Scalar, y: Scalar) -> Sum:
    return Sum(x * y, excess(x, y, x * y))


def add(large: Sum, small: Sum) -> Sum:
    head, tail = exact_sum(large.head, small.head)
    return exact_sum(head, tail + (large.tail + small.tail))


def multiply(x: Sum, y: Sum) -> Sum:
    head, tail = exact_product(x.head, y.head)
    return exact_sum(head, tail + (x.head * y.tail + x.tail * y.head))


def divide(x: Scalar, y: Sum) -> Sum:
    head = x / y.head
    return exact_sum(head, -(excess(head, y.head, x) + head * y.tail) / y.head)
