"""When an op on extents is plain index arithmetic: where no float rounds and no integer wraps."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from tilefit.ir import index as ix
from tilefit.ir.dtypes import BOOL, DType
from tilefit.ir.index import Index

_MOST_SCALE = 1 << 60  # far from where an f32 overflows or is subnormal


class UnknownError(Exception):
    """The value is no index expression."""


@dataclass(frozen=True)
class Ratio:
    """A truth value is 0 or 1. A float is the one nearest to the ratio."""

    numerator: Index
    denominator: int = 1

    @property
    def is_rounded(self) -> bool:
        """Then the float and the ratio only lie between the same two integers."""
        return self.denominator.bit_count() != 1


@dataclass(frozen=True)
class Proviso:
    """A ratio is an op's result while `low <= value <= high`."""

    value: Index
    low: int
    high: int
    dtype: DType


def truncate(dividend: Index, divisor: Index) -> Index:
    if not ix.at_most(0, divisor):
        raise UnknownError
    if ix.exact_quotient(dividend, divisor) is not None:
        return ix.floordiv(dividend, divisor)
    positive, negative = ix.maximum(dividend, 0), ix.maximum(-dividend, 0)
    return ix.floordiv(positive, divisor) - ix.floordiv(negative, divisor)


_ON_COMMON_DENOMINATOR: dict[str, Callable[..., Index]] = {
    "add": operator.add,
    "sub": operator.sub,
    "min": ix.minimum,
    "max": ix.maximum,
    "neg": operator.neg,
    "abs": lambda x: ix.maximum(x, -x),
    "rem": lambda x, y: x - truncate(x, y) * y,
    "select": lambda condition, x, y: y + (x - y) * ix.minimum(condition, 1),
    **ix.COMPARISONS,
}
_ON_TRUTH_VALUES: dict[str, Callable[..., Index]] = {
    "and": ix.minimum,
    "or": ix.maximum,
    "xor": lambda x, y: x + y - 2 * x * y,
    "not": lambda x: 1 - x,
}
_TO_WHOLE: dict[str, Callable[[Index, Index], Index]] = {
    "floor": ix.floordiv,
    "ceil": ix.ceildiv,
    "trunc": truncate,
    "cast": truncate,
}
_MAY_NOT_FIT = ("add", "sub", "mul", "div", "neg", "abs", "cast")


def _unbounded(op: str, operands: Sequence[Ratio], dtype: DType) -> tuple[Index, int]:
    x, y = operands[0], operands[-1]
    if op == "cast" and dtype.is_float:
        return x.numerator, x.denominator
    if op in _TO_WHOLE:
        return _TO_WHOLE[op](x.numerator, x.denominator), 1
    if any(operand.is_rounded for operand in operands):
        raise UnknownError
    if op in _ON_COMMON_DENOMINATOR:
        unit = max(operand.denominator for operand in operands)
        scaled = (operand.numerator * (unit // operand.denominator) for operand in operands)
        return _ON_COMMON_DENOMINATOR[op](*scaled), 1 if dtype is BOOL else unit
    if op in _ON_TRUTH_VALUES and dtype is BOOL:
        return _ON_TRUTH_VALUES[op](*(operand.numerator for operand in operands)), 1
    if op == "mul":
        return x.numerator * y.numerator, x.denominator * y.denominator
    if op == "div" and not dtype.is_float:
        return truncate(x.numerator, y.numerator), 1
    if op == "div" and isinstance(y.numerator, int) and y.numerator > 0:
        return x.numerator * y.denominator, x.denominator * y.numerator
    raise UnknownError


def apply(op: str, operands: Sequence[Ratio], dtype: DType) -> tuple[Ratio, Proviso | None]:
    """The result in lowest terms, and what it takes for the type to hold it, unless that is sure.

    A float holds every numerator of as many bits as it has digits. Such a quotient also lies too
    far from any other integer to round to it.
    """
    numerator, denominator = _unbounded(op, operands, dtype)
    content = math.gcd(*ix.terms(numerator).values())
    common = math.gcd(content, denominator)
    ratio = Ratio(ix.floordiv(numerator, common), denominator // common)
    if dtype.is_float:
        if max(content, denominator) > _MOST_SCALE:
            raise UnknownError
        value, high = ratio.numerator, 2 << np.finfo(dtype.numpy).nmant
        if ratio.denominator == 1:  # factors of two go into the exponent
            value = ix.floordiv(value, content // common & -(content // common))
        low = -high
    elif dtype is not BOOL and op in _MAY_NOT_FIT:
        value, low, high = numerator, int(dtype.lowest), int(dtype.highest)
    else:
        return ratio, None
    least, most = ix.interval(value)
    if most <= high and (low <= least or ix.at_most(low, value)):
        return ratio, None
    return ratio, Proviso(value, low, high, dtype)
