"""Tells a wrong value from one that rounding explains.

No fixed tolerance can: a sum may cancel, and a value near a tie may round or compare either way.
So where values differ, the reference runs again with noise in its arithmetic, and an element is
wrong only if it lies well beyond the spread of those runs.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import ml_dtypes
import numpy as np

from tilefit.interpreter.evaluate import Noise
from tilefit.ir.dtypes import BY_NUMPY_NAME, Array, type_text
from tilefit.ir.graph import Load
from tilefit.ir.scalar import Const, Scalar
from tilefit.ir.term import find

_TRIALS = 12
_NOISE_ULPS = 16  # of the type that arithmetic is done in
_MARGIN = 4  # times the spread
_finfo: Callable[[Any], np.finfo[Any]] = ml_dtypes.finfo


@dataclass(frozen=True)
class Tolerance:
    rtol: float
    atol: float  # as a share of the largest value of a tensor

    def around(self, expected: Array) -> Array:
        if not BY_NUMPY_NAME[expected.dtype.name].is_float:
            return np.zeros(expected.shape, np.float32)
        size = np.abs(np.nan_to_num(_wide(expected), nan=0, posinf=0, neginf=0))
        stored = _finfo(expected.dtype)
        relative = self.rtol + float(stored.eps)
        least = max(self.atol * size.max(initial=0), float(stored.smallest_subnormal))
        return np.asarray(least + relative * size)


def _wide(array: Array) -> Array:
    return array.astype(np.float32 if array.itemsize < 4 or array.dtype.char == "f" else np.float64)


def _distance(actual: Array, expected: Array) -> Array:
    """0 for equal values and between NaNs; infinite between a NaN and a number."""
    a, b = _wide(actual), _wide(expected)
    same = (actual == expected) | (np.isnan(a) & np.isnan(b))
    least = 0 if BY_NUMPY_NAME[expected.dtype.name].is_float else 1  # large integers lose bits
    apart = np.nan_to_num(np.maximum(np.abs(a - b), least), nan=np.inf, posinf=np.inf)
    return np.where(same, 0, apart)


def _noise(generator: np.random.Generator, term: Scalar, values: Array) -> Array:
    if values.dtype.kind != "f" or isinstance(term, Const):
        return values
    size = _NOISE_ULPS * float(np.finfo(values.dtype).eps)
    # What comes from f16 or bf16 may be rounded to it again: by a store, or for a matrix unit.
    stored = (load.tensor.dtype for load in find(Load, term))
    halves = [float(_finfo(x.numpy).eps) for x in stored if x.is_float and x.size == 2]
    size = max([size, *(eps / 2 for eps in halves)])
    change = 1 + size * generator.uniform(-1, 1, values.shape)
    return np.asarray(values * change, values.dtype)


def _describe(actual: Array, expected: Array, excess: Array) -> str:
    worst = np.unravel_index(np.argmax(excess), excess.shape)
    count = f"{np.count_nonzero(excess):,} of {actual.size:,} elements"
    place = f"most at {list(map(int, worst))}: {actual[worst]!s}, not {expected[worst]!s}"
    return f"{count} of {type_text(actual.shape, actual.dtype)} differ, {place}"


def disagreement(
    actual: Sequence[Array],
    expected: Sequence[Array],
    rerun: Callable[[Noise], Sequence[Array]],
    tolerance: Tolerance,
) -> str | None:
    """Describes the first array that is wrong, if any is. `rerun` computes `expected` again."""
    for own, wanted in zip(actual, expected, strict=True):
        if own.shape != wanted.shape:
            return f"{type_text(own.shape, own.dtype)}, not {type_text(wanted.shape, wanted.dtype)}"
    noise = partial(_noise, np.random.default_rng(0))
    with np.errstate(all="ignore"):
        excess = [
            np.where((apart := _distance(own, wanted)) > tolerance.around(wanted), apart, 0)
            for own, wanted in zip(actual, expected, strict=True)
        ]
        for _ in range(_TRIALS):
            if not any(map(np.any, excess)):
                break
            for over, noisy, wanted in zip(excess, rerun(noise), expected, strict=True):
                if noisy.shape == wanted.shape:
                    over[over <= _MARGIN * _distance(noisy, wanted)] = 0
    wrong = (each for each in zip(actual, expected, excess, strict=True) if each[2].any())
    return next((_describe(*each) for each in wrong), None)
