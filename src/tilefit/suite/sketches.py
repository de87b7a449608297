"""A result in a few numbers, which change if any element does by more than rounding."""

from __future__ import annotations

import numpy as np

from tilefit.ir.dtypes import BY_NAME, Array, type_text
from tilefit.suite.records import Sketch

_PARTS = 16
_TOLERANCE, _NARROW_TOLERANCE, _INTEGER_TOLERANCE = 1e-3, 3e-2, 1e-9
_NOTHING = 1e-6  # a result that is all rounding error has no scale of its own
_LARGEST = 1e150  # whose square a sum can hold


def sketch(array: Array) -> Sketch:
    """Weights of either sign keep errors from cancelling, and make a sum as large as an element."""
    sums, squares, nonfinite = [], 0.0, 0
    for part in np.array_split(array.reshape(-1), min(_PARTS, array.size)) if array.size else ():
        with np.errstate(all="ignore"):
            values = part.astype(np.float64)
        is_finite = np.isfinite(values)
        values = np.where(is_finite, values, 0).clip(-_LARGEST, _LARGEST)
        weights = np.cos(np.arange(part.size, dtype=np.float64) ** 2 % 1009)
        sums.append(float(f"{(values * weights).sum() / part.size**0.5:.12g}"))
        squares += float((values * values).sum() / array.size)
        nonfinite += part.size - int(is_finite.sum())
    return Sketch(
        type_text(array.shape, array.dtype), float(f"{squares**0.5:.6g}"), nonfinite, sums
    )


def change(old: Sketch, new: Sketch) -> str | None:
    if old.type != new.type or len(old.sums) != len(new.sums):
        return f"was {old.type}, and is {new.type}"
    if old.nonfinite != new.nonfinite:
        return f"had {old.nonfinite:,} NaNs and infinities, and has {new.nonfinite:,}"
    dtype = BY_NAME.get(old.type.rpartition("x")[2])
    if dtype and dtype.is_float:
        allowed = old.scale * (_NARROW_TOLERANCE if dtype.is_narrow else _TOLERANCE) + _NOTHING
    else:
        allowed = old.scale * _INTEGER_TOLERANCE
    moved = max((abs(a - b) for a, b in zip(old.sums, new.sums, strict=True)), default=0)
    if moved <= allowed:
        return None
    return f"moved by about {moved:.2g}, among values of about {old.scale:.2g}"
