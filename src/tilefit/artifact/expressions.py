"""Extents and control steps as JSON."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import fields
from typing import Any

from tilefit.ir import control
from tilefit.ir import index as ix
from tilefit.ir.dtypes import BY_NAME, DType
from tilefit.ir.graph import Requirement, Tensor
from tilefit.ir.program import Dispatch, Entry, Place, Work

_OPERATORS: dict[str, Any] = {
    "floordiv": ix.floordiv,
    "mod": ix.mod,
    "min": ix.minimum,
    "max": ix.maximum,
    "broadcast": ix.broadcast,
    "add": lambda *parts: ix.total(parts),
    "mul": lambda *factors: ix.product(factors),
    "symbol": ix.Symbol,
    "type": BY_NAME.__getitem__,
    "list": lambda *items: items,
}
# Their names and the order of their fields are part of the format.
_RECORDS: dict[str, Any] = {
    record.__name__: record
    for record in (
        *(control.Function, control.Block, control.Call, control.Measure),
        *(control.Branch, control.Repeat, control.While, Entry, Requirement, Dispatch, Place, Work),
    )
}


class Encoder:
    """Numbers and strings stand for themselves. All else is a list: its kind, then its parts."""

    def __init__(self) -> None:
        self._tensors: dict[Tensor, int] = {}

    def __call__(self, value: Any) -> Any:
        match value:
            case int() | str():
                return value
            case ix.Symbol(name) | DType(name):
                return ["type" if isinstance(value, DType) else "symbol", name]
            case ix.Sum(items):
                return ["add", *(["mul", k, *map(self, atoms)] for atoms, k in items)]
            case ix.Division() | ix.Choice():
                return [type(value).__name__.lower(), *map(self, value.children)]
            case Tensor(dtype, shape):
                number = self._tensors.setdefault(value, len(self._tensors))
                return ["tensor", number, self(dtype), self(shape)]
            case Sequence():
                return ["list", *map(self, value)]
        assert type(value).__name__ in _RECORDS, value
        return [
            type(value).__name__,
            *(self(getattr(value, field.name)) for field in fields(value)),
        ]


class Decoder:
    def __init__(self) -> None:
        self._tensors: dict[int, Tensor] = {}

    def __call__(self, data: Any) -> Any:
        if not isinstance(data, list):
            return data
        kind, parts = data[0], [self(part) for part in data[1:]]
        if kind == "tensor":
            return self._tensors.setdefault(parts[0], Tensor(*parts[1:]))
        return (_RECORDS.get(kind) or _OPERATORS[kind])(*parts)
