"""Which constants may be saved, and what stands in for the others."""

from __future__ import annotations

import math
import re
from collections.abc import Iterable, Sequence

import numpy as np

from tilefit.frontends.known_values import KnownValues
from tilefit.frontends.tree import ArrayElements, Elements, Operation
from tilefit.ir.dtypes import BOOL, BY_NUMPY_NAME, I32, I64, Array, DType
from tilefit.ir.graph import Tensor

MOST_LISTED = 16  # elements; the pads of eight axes are that many

_PLAIN = (0, 1, -1, 0.5, 2, 3, 6, math.inf, -math.inf)
_QUANTISED = re.compile("quant|qlinear|qgemm|qattention|integer|nbits|^add$", re.IGNORECASE)
# The floats that decide a result's shape, by op and operand.
_SIZES = {"Resize": (1, 2), "Upsample": (1,), "Range": (0, 1, 2), "OneHot": (1,)}
# The attributes in which ONNX lists the elements of a constant.
_LISTED = {"value_float": "f4", "value_floats": "f4", "value_int": "i8", "value_ints": "i8"}

Use = tuple[str, int]  # an op's type, and which of its operands
AS_DATA: Use = ("quantised", 0)  # where integers of 32 bits are no sizes


def value_of(definition: Operation) -> Elements | None:
    """The tensor that a constant or a global holds."""
    for name, value in definition.attributes.items():
        if isinstance(value, Elements):
            return value
        if dtype := _LISTED.get(name.rpartition(".")[2]):
            return ArrayElements(np.asarray(value, dtype))
    return None


def peek(elements: Elements) -> Array | None:
    """The array, if it can be read and might be a literal."""
    try:
        return elements.peek(MOST_LISTED)
    except Exception:  # the fault may be just there
        return None


def is_plain(array: Array) -> bool:
    """Whether it is one everyday number throughout, as a mask of zeros or an exponent of 2 is."""
    if array.size == 0:
        return True
    is_uniform = not any(array.strides) or (
        array.size <= MOST_LISTED and np.all(array == array.flat[0])
    )
    return bool(is_uniform) and float(array.flat[0]) in _PLAIN


def is_literal(array: Array, uses: Iterable[Use]) -> bool:
    """Whether a constant is part of the model's structure, and not something that it learnt."""
    if array.size > MOST_LISTED or array.ndim > 1:
        return is_plain(array)
    dtype = BY_NUMPY_NAME[array.dtype.name]
    if dtype is I32:  # as the biases of quantised ops are, too
        return is_plain(array) or not any(_QUANTISED.search(op) for op, _ in uses)
    is_size = any(position in _SIZES.get(op, ()) for op, position in uses)
    return dtype in (I64, BOOL) or is_size or is_plain(array)


def is_list_of_sizes(value: Tensor, known: KnownValues) -> bool:
    """Whether it follows from shapes. An input in its place would make them come from data."""
    is_short = value.rank <= 1 and isinstance(value.size, int) and value.size <= MOST_LISTED
    return is_short and value.dtype in (I32, I64) and known.integers(value) is not None


def period(dtype: DType) -> int:
    """Made-up element `i` is `i % period`, or for floats one more than that, times `step`."""
    return 7 if dtype.is_float or dtype.width in (4, 8, 16) else 2  # wide integers may be indices


def step(dtype: DType) -> float:
    return 0.125 if dtype.width >= 8 else 0.5


def made_up(shape: Sequence[int], dtype: DType) -> Array:
    steps = np.arange(math.prod(shape)).reshape(shape) % period(dtype)
    return np.asarray((steps + 1) * step(dtype) if dtype.is_float else steps).astype(dtype.numpy)
