"""Compares a result with what was expected. Integers must be equal, and NaN matches NaN."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field

import numpy as np

from tilefit.ir.dtypes import BY_NUMPY_NAME, Array, DType, type_text


@dataclass(frozen=True)
class Tolerance:
    """A float may be off by `atol + rtol * abs(expected)`."""

    rtol: float
    atol: float
    by_dtype: Mapping[DType, Tolerance] = field(default_factory=dict)  # for types with their own

    def around(self, expected: Array) -> Array:
        """How far off each element may be."""
        own = self.by_dtype.get(BY_NUMPY_NAME[expected.dtype.name], self)
        return own.atol + own.rtol * finite_magnitudes(expected)


@dataclass(frozen=True, eq=False)
class WrongType:
    """The shapes or the element types differ."""

    actual: Array
    expected: Array

    def __str__(self) -> str:
        return f"is {type_of(self.actual)}, not {type_of(self.expected)}"


@dataclass(frozen=True, eq=False)
class WrongValues:
    actual: Array
    expected: Array
    errors: Array  # 0 where an element is right

    def __str__(self) -> str:
        return f"differs in {self.count_text}\n  {self.worst_text}"

    @property
    def count_text(self) -> str:
        return f"{np.count_nonzero(self.errors):,} of {self.errors.size:,} elements"

    @property
    def worst_text(self) -> str:
        worst = np.unravel_index(np.argmax(self.errors), self.errors.shape)
        values = f"{self.actual[worst]!s}, not {self.expected[worst]!s}"
        return f"most at {list(map(int, worst))}: {values}"


Mismatch = WrongType | WrongValues  # as text, it follows the result's name in a sentence


def type_of(array: Array) -> str:
    return type_text(array.shape, array.dtype)


def finite_magnitudes(array: Array) -> Array:
    """In f64, with 0 for NaNs and infinities."""
    with np.errstate(all="ignore"):  # a signalling NaN warns when it is converted
        wide = array.astype(np.float64)
    return np.where(np.isfinite(wide), np.abs(wide), 0)


def _is_float(array: Array) -> bool:
    return BY_NUMPY_NAME[array.dtype.name].is_float


def distance(actual: Array, expected: Array) -> Array:
    """0 between equal values and between NaNs; infinite between a NaN and a number."""
    with np.errstate(all="ignore"):
        left, right = actual.astype(np.float64), expected.astype(np.float64)
        apart = np.abs(left - right)
    if not _is_float(expected):
        return np.where(actual == expected, 0, np.maximum(apart, 1))  # f64 rounds large integers
    is_same = (left == right) | (np.isnan(left) & np.isnan(right))
    return np.where(is_same, 0, np.where(np.isnan(apart), np.inf, apart))


def compare_values(actual: Array, expected: Array, tolerance: Tolerance) -> WrongValues | None:
    """For arrays of one shape."""
    errors = distance(actual, expected)
    if _is_float(expected):
        with np.errstate(over="ignore"):
            errors[np.isfinite(errors) & (errors <= tolerance.around(expected))] = 0
    return WrongValues(actual, expected, errors) if errors.any() else None


def compare(actual: Array, expected: Array, tolerance: Tolerance) -> Mismatch | None:
    if actual.shape != expected.shape or actual.dtype.name != expected.dtype.name:
        return WrongType(actual, expected)
    return compare_values(actual, expected, tolerance)
