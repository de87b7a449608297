"""The values of a call as tensors, for a model that `containers` has rewritten."""

from __future__ import annotations

import math
from itertools import islice
from typing import Any, TypeAlias

import numpy as np

from tilefit.ir.description import Declared, Description
from tilefit.ir.dtypes import Array
from tilefit.onnxruntime.exceptions import InvalidArgument
from tilefit.wording import quote

# A tensor's rank, or that of each item of a sequence. None for an empty optional.
Form: TypeAlias = int | tuple[int, ...] | None

_CONTAINERS = ("seq(tensor", "optional(tensor", "optional(seq(tensor")


def is_sequence(value: Declared) -> bool:
    return value.type.startswith("seq(tensor")


def has_forms(value: Declared) -> bool:
    """ONNX Runtime takes any rank where a scalar is declared, too."""
    is_tensor = value.type.startswith("tensor")
    return not value.extents if is_tensor else value.type.startswith(_CONTAINERS)


def needs_rewriting(model: Description) -> bool:
    scalars = [x for x in model.inputs if x.extents == () and x.type.startswith("tensor")]
    has_open_input = any(has_forms(x) and x not in scalars for x in model.inputs)
    return has_open_input or any(map(is_sequence, model.results))


def part_name(name: str, number: int) -> str:
    return f"{name}[{number}]"


def split(declared: Declared, value: Any) -> tuple[Form, dict[str, Any]]:
    """An input's form, and the tensors that stand for it."""
    name = declared.name
    if value is None:
        return None, {}
    if declared.type.startswith("optional"):
        name = part_name(name, 0)
    if "seq(" not in declared.type:
        return np.ndim(value), {name: value}
    if not isinstance(value, list | tuple):
        raise InvalidArgument(f"input {quote(declared.name)} must be a list of arrays")
    return tuple(map(np.ndim, value)), {part_name(name, n): x for n, x in enumerate(value)}


def joined(data: Array, shapes: Array) -> list[Array]:
    """A sequence, from its items' elements, and each item's rank and extents."""
    items, start, numbers = [], 0, iter(shapes.tolist())
    for rank in numbers:
        shape = tuple(islice(numbers, rank))
        items.append(data[start : (start := start + math.prod(shape))].reshape(shape))
    return items
