"""Checks a call's arguments against a signature."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from tilefit.errors import Error
from tilefit.ir.dtypes import Array, DType, type_text
from tilefit.ir.program import Port, Signature
from tilefit.system.memory import check_fits
from tilefit.wording import quote, reason

_CHEAP_TO_COPY = 16 << 10  # which is faster than finding the address of a read-only array


def describe_ports(ports: Sequence[Port]) -> str:
    return ", ".join(f"{quote(port.name)}: {port.type_text}" for port in ports) or "none"


def in_order(
    signature: Signature, positional: Sequence[Any], named: Mapping[str, Any]
) -> Sequence[Any]:
    ports = signature.inputs
    if len(positional) + len(named) == len(ports):
        try:
            return [*positional, *[named[port.name] for port in ports[len(positional) :]]]
        except KeyError:
            pass
    names = [port.name for port in ports]
    given, wanted = names[: len(positional)], names[len(positional) :]
    if len(positional) > len(ports):
        problem = f"too many inputs: {len(positional)} for {len(ports)}"
    elif strays := [name for name in named if name not in wanted]:
        problem = f"input {quote(strays[0])} " + (
            "is given twice" if strays[0] in given else "is unknown"
        )
    else:
        problem = f"input {quote(next(name for name in wanted if name not in named))} is missing"
    raise Error(f"{problem}\n  the inputs are {describe_ports(signature.inputs)}")


def converted(numbers: Array, dtype: DType) -> Array:
    """Floats are rounded. A number that the type cannot hold raises an `OverflowError`."""
    with np.errstate(all="ignore"):
        result = numbers.astype(dtype.numpy, order="C")
        if dtype.is_float:
            held = result.astype(np.float64)
            is_lost = (np.isnan(held) != np.isnan(numbers)) | (np.isinf(held) != np.isinf(numbers))
            if dtype.encoding and dtype.encoding.specials == "none":  # it saturates
                is_lost |= abs(numbers.astype(np.float64)) > dtype.largest
            lost = numbers[is_lost][:1].tolist()
        else:
            ends = (int(numbers.min()), int(numbers.max())) if numbers.size else ()
            lost = [end for end in ends if not dtype.lowest <= end <= dtype.highest]
    if lost:
        raise OverflowError(f"{lost[0]} does not fit in {dtype}")
    return result


def _convertible_kinds(dtype: DType) -> str:
    """NumPy's letters for the Python numbers that may stand for the type."""
    if dtype.is_float:
        return "biuf"
    return "biu" if dtype.is_integer else "b"


def as_numpy(value: Any) -> Array:
    only_dlpack = hasattr(value, "__dlpack__") and not hasattr(value, "__array__")
    return np.from_dlpack(value) if only_dlpack else np.asarray(value)


def complex_type(part: np.dtype[Any]) -> np.dtype[Any]:
    return np.result_type(part, np.complex64)


def as_pairs(array: Array) -> Array:
    """A complex array as its two parts along a last axis. Any other stays as it is."""
    return array[..., None].view(array.real.dtype) if array.dtype.kind == "c" else array


def as_array(port: Port, value: Any) -> Array:
    """The value as compiled code reads it. An array's type is never converted silently."""
    dtype = port.dtype.numpy
    if type(value) is np.ndarray and (value.dtype is dtype or value.dtype == dtype):
        if value.flags.carray:
            return value
        if value.nbytes <= _CHEAP_TO_COPY:
            return value.copy()
        if value.flags.c_contiguous and value.flags.aligned:
            return value
    subject = f"input {quote(port.name)} must be {port.type_text}"
    try:
        array = as_numpy(value)
        is_literal = type(value) in (bool, int, float, complex, list, tuple)
        if port.is_complex and array.dtype.kind == "c":
            array = as_pairs(array.astype(complex_type(dtype)) if is_literal else array)
        if is_literal and array.dtype.kind in _convertible_kinds(port.dtype):
            return converted(array, port.dtype)
    except (ValueError, TypeError, OverflowError, RuntimeError, BufferError) as error:
        problem = f"this {type(value).__name__} cannot be read as that: {reason(error)}"
        raise Error(f"{subject}, and {problem}") from None
    if array.dtype.kind in "OSU":
        raise Error(f"{subject}, not a {type(value).__name__}")
    if array.dtype.newbyteorder("=") != dtype:
        raise Error(f"{subject}, not {type_text(array.shape, array.dtype)}")
    if not array.flags.c_contiguous:  # a broadcast costs nothing yet
        check_fits(array.nbytes, f"input {quote(port.name)}")
    return np.require(array, dtype, ("C", "A"))
