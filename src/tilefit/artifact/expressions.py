"""Extents and control steps as JSON."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import MISSING, fields
from functools import cache
from typing import Any

from tilefit.artifact.typed import LARGEST_NUMBER, NonsenseError, expect
from tilefit.ir import control
from tilefit.ir import index as ix
from tilefit.ir.dtypes import BY_NAME, DType
from tilefit.ir.graph import Requirement, Tensor
from tilefit.ir.program import Dispatch, Entry, Place, Work
from tilefit.wording import quote


def _term(coefficient: ix.Index, *atoms: ix.Index) -> ix.Index:
    term = ix.product([coefficient, *atoms])
    is_small = all(abs(k) < LARGEST_NUMBER for k in ix.terms(term).values())
    expect(is_small, "a number is too large")
    return term


_OPERATORS: dict[str, Any] = {
    "floordiv": ix.floordiv,
    "mod": ix.mod,
    "min": ix.minimum,
    "max": ix.maximum,
    "broadcast": ix.broadcast,
    "add": lambda *parts: ix.total(parts),
    "mul": _term,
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
    """Checks the parts of expressions. Those of records are left to a check of their types."""

    def __init__(self) -> None:
        self._tensors: dict[int, Tensor] = {}

    def __call__(self, data: Any) -> Any:
        if type(data) is not list:
            return data
        expect(data and type(data[0]) is str, "a list does not start with its kind")
        kind, parts = data[0], [self(part) for part in data[1:]]
        if kind == "list":
            return tuple(parts)
        if kind in _OPERATORS:
            counts = (2,) if kind in ("floordiv", "mod") else range(1, len(parts) + 1)
            if len(parts) in counts and all(map(_is_index, parts)):
                return _OPERATORS[kind](*parts)
        elif kind in _RECORDS:
            if len(parts) in _field_counts(kind):
                return _RECORDS[kind](*parts)
        else:
            match kind, *parts:
                case "symbol", str(name):
                    return ix.Symbol(name)
                case "type", str(name) if name in BY_NAME:
                    return BY_NAME[name]
                case "tensor", int(number), dtype, shape:
                    return self._tensors.setdefault(number, Tensor(dtype, shape))
        raise NonsenseError(f"{quote(kind)} is unknown, or has the wrong parts")


def _is_index(part: object) -> bool:
    return abs(part) < LARGEST_NUMBER if isinstance(part, int) else isinstance(part, ix.Expr)


@cache
def _field_counts(kind: str) -> range:
    """An older module lacks the fields that were added later, and those have defaults."""
    defaults = [part.default for part in fields(_RECORDS[kind])]
    return range(defaults.count(MISSING), len(defaults) + 1)
