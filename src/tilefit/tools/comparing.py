"""Tells how a result differs from what was expected."""

from __future__ import annotations

import numpy as np

from tilefit.ir.dtypes import BY_NUMPY_NAME, Array, type_text


def difference(actual: Array, expected: Array, rtol: float, atol: float) -> str | None:
    """None if they match. Integers must be equal, and NaN matches NaN."""
    if actual.shape != expected.shape or actual.dtype.name != expected.dtype.name:
        own, wanted = (type_text(array.shape, array.dtype) for array in (actual, expected))
        return f"is {own}, not {wanted}"
    wide_actual, wide_expected = actual.astype(np.float64), expected.astype(np.float64)
    with np.errstate(all="ignore"):
        if not BY_NUMPY_NAME[actual.dtype.name].is_float:
            wrong = actual != expected
        else:
            wrong = ~np.isclose(wide_actual, wide_expected, rtol, atol, equal_nan=True)
        if not wrong.any():
            return None
        distance = np.where(wrong, np.abs(wide_actual - wide_expected), -1)
    worst = np.unravel_index(np.argmax(distance), actual.shape)
    count = f"differs in {np.count_nonzero(wrong):,} of {actual.size:,} elements"
    return f"{count}\n  most at {list(map(int, worst))}: {actual[worst]!s}, not {expected[worst]!s}"
