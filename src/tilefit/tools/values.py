"""Tensors on the command line: `@x.npy`, `@x.pb`, `2x3xf32=@x.bin`, `2xi32=[1 2]`, `5`."""

from __future__ import annotations

import math
import re
from collections.abc import Sequence

import numpy as np

from tilefit.errors import Error
from tilefit.ir.dtypes import BOOL, BY_NAME, F32, Array, DType, type_text
from tilefit.ir.program import Port
from tilefit.runtime.arguments import as_pairs, converted
from tilefit.system.memory import check_fits
from tilefit.tools.array_files import open_for, open_value, read_array, read_typed
from tilefit.wording import quote, reason

TYPED = re.compile(r"((?:\d+x)*)([a-z]+\d+(?:E\w+)?)\s*(?:=(.*))?", re.DOTALL | re.ASCII)
_MOST_PRINTED = 64
_FORMS = "@x.npy, 2x3xf32=7 or '3xf32=1 2 3'"


def parse_value(text: str, default: DType) -> Array:
    """`default` is the type of a bare number."""
    if text.startswith("@"):
        return read_array(open_value(text[1:]), text[1:], default)
    try:
        typed = TYPED.fullmatch(text.strip())
        if typed is None:
            if not re.fullmatch(
                r"[-+]?([\d.]+(e[-+]?\d+)?|inf|nan)|true|false", text.strip(), re.I
            ):
                hint = f"@{text}" if text.lower().endswith((".npy", ".npz", ".pb")) else _FORMS
                raise ValueError(f"write it as {hint}")
            return _from_elements(text, (), default)
        extents, name, content = typed.groups()
        if name not in BY_NAME:
            raise ValueError(f"the element types are {', '.join(BY_NAME)}")
        shape, dtype = tuple(int(extent) for extent in extents.split("x")[:-1]), BY_NAME[name]
        if content and content.startswith("@"):
            return read_typed(open_value(content[1:]), content[1:], shape, dtype)
        check_fits(math.prod(shape) * dtype.size, f"bad value {quote(text)}: it")
        return _from_elements(content, shape, dtype) if content else np.zeros(shape, dtype.numpy)
    except (ValueError, OverflowError, MemoryError) as error:
        raise Error(f"bad value {quote(text)}: {reason(error)}") from None


def parse_for(texts: Sequence[str], ports: Sequence[Port]) -> list[Array]:
    """The values for the ports in order. An archive stands for several."""
    values: list[Array] = []

    def wanted() -> DType:
        return ports[len(values)].dtype if len(values) < len(ports) else F32

    for text in texts:
        if text.startswith("@"):
            for file in open_for(text[1:], ports, len(values)):
                array = read_array(file, text[1:], wanted())
                is_complex = len(values) < len(ports) and ports[len(values)].is_complex
                values.append(as_pairs(array) if is_complex else array)
        else:
            values.append(parse_value(text, wanted()))
    return values


def _number(word: str, dtype: DType) -> float:
    if dtype is BOOL and word.lower() in ("true", "false"):
        return word.lower() == "true"
    try:
        number = float(word) if dtype.is_float else int(word)
    except ValueError:
        raise ValueError(f"{quote(word)} is no {dtype}") from None
    if not dtype.is_float and not dtype.lowest <= number <= dtype.highest:
        raise ValueError(f"{number} does not fit in {dtype}")
    return number


def _from_elements(text: str, shape: tuple[int, ...], dtype: DType) -> Array:
    numbers = [_number(word, dtype) for word in re.findall(r"[^\s,\[\]]+", text)]
    if len(numbers) not in (1, math.prod(shape)):
        raise ValueError(f"it has {len(numbers)} elements, not {math.prod(shape)}")
    values = converted(np.array(numbers, float if dtype.is_float else dtype.numpy), dtype)
    return np.full(shape, values[0], dtype.numpy) if len(numbers) == 1 else values.reshape(shape)


def format_value(array: Array) -> str:
    """As `parse_value` reads it. A large array shows only its first elements."""

    def nested(part: Array) -> str:
        if part.ndim <= 1:
            return " ".join(str(int(x) if part.dtype == bool else x) for x in part.flat)
        return "".join(f"[{nested(row)}]" for row in part)

    if array.size > _MOST_PRINTED:
        shown = nested(array.reshape(-1)[:8]) + " ... (--output @FILE.npy saves all of it)"
    else:
        shown = nested(array) if array.size else ""
    return f"{type_text(array.shape, array.dtype)}={shown}"
