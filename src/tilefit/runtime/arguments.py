"""Checks a call's arguments against a signature."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from tilefit.errors import Error, quote
from tilefit.ir.dtypes import Array, type_text
from tilefit.ir.index import MAX_DYNAMIC_EXTENT, Symbol
from tilefit.ir.program import Port, Signature


def describe_inputs(signature: Signature) -> str:
    return ", ".join(f"{quote(port.name)}: {port.type_text}" for port in signature.inputs) or "none"


def in_order(
    signature: Signature, positional: Sequence[Any], named: Mapping[str, Any]
) -> Sequence[Any]:
    ports = signature.inputs
    if not named and len(positional) == len(ports):
        return positional
    names = [port.name for port in ports]
    given, wanted = names[: len(positional)], names[len(positional) :]
    if len(positional) > len(ports):
        problem = f"too many inputs: {len(positional)} for {len(ports)}"
    elif strays := [name for name in named if name not in wanted]:
        problem = f"input {quote(strays[0])} " + (
            "is given twice" if strays[0] in given else "is unknown"
        )
    elif missing := [name for name in wanted if name not in named]:
        problem = f"input {quote(missing[0])} is missing"
    else:
        return [*positional, *(named[name] for name in wanted)]
    raise Error(f"{problem}\n  the inputs are {describe_inputs(signature)}")


def as_array(port: Port, value: Any) -> Array:
    """The value as compiled code reads it. An array's type is never converted silently."""
    dtype = port.dtype.numpy
    if type(value) is np.ndarray and value.dtype == dtype and value.flags.c_contiguous:
        return value
    subject = f"input {quote(port.name)} must be {port.type_text}"
    try:
        array = np.asarray(value)
        is_literal = type(value) in (bool, int, float, list, tuple)
        if is_literal and array.dtype.kind in (
            "biuf" if port.dtype.is_float else "biu" if port.dtype.is_integer else "b"
        ):
            return np.array(value, dtype)
    except (ValueError, TypeError, OverflowError, RuntimeError):
        raise Error(f"{subject}, and this {type(value).__name__} cannot be read as that") from None
    if array.dtype.kind in "OSU":
        raise Error(f"{subject}, not a {type(value).__name__}")
    if array.dtype.newbyteorder("=") != dtype:
        raise Error(f"{subject}, not {type_text(array.shape, array.dtype)}")
    return np.asarray(array, dtype, order="C")


def check_shapes(signature: Signature, shapes: Sequence[tuple[int, ...]]) -> None:
    values: dict[Symbol, int] = {}
    source: dict[Symbol, Port] = {}
    for port, shape in zip(signature.inputs, shapes, strict=True):
        problem = (
            f"input {quote(port.name)} must be {port.type_text}, not {type_text(shape, port.dtype)}"
        )
        if len(shape) != len(port.shape):
            raise Error(problem)
        for extent, size in zip(port.shape, shape, strict=True):
            if not isinstance(extent, Symbol):
                if extent != size:
                    raise Error(problem)
            elif size > MAX_DYNAMIC_EXTENT:
                raise Error(f"{problem}: {extent} can be at most {MAX_DYNAMIC_EXTENT:,}")
            elif values.setdefault(extent, size) != size:
                raise Error(
                    f"{problem}: {extent} is {values[extent]} in {quote(source[extent].name)}"
                )
            else:
                source.setdefault(extent, port)
