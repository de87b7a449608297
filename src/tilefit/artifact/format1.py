"""Reads the header of a module in format 1, and gives the JSON of today's records.

That format wrote tensors, formulas and steps in full wherever they occur, each as a list of its
kind and its parts. What is not understood here is left for the check of the records to report.
"""

from __future__ import annotations

from typing import Any

from msgspec import ValidationError

from tilefit.errors import expect
from tilefit.wording import quote

_FORMULAS = ("add", "mul", "floordiv", "mod", "min", "max", "broadcast")
# The fields of each kind, in the order in which they were written.
_FIELDS = {
    "Function": "names inputs outputs body scalar_outputs",
    "Block": "parameters steps results",
    "Call": "graph operands results",
    "Measure": "source symbol place",
    "Branch": "condition then otherwise results",
    "Repeat": "count counter initial body results",
    "While": "initial test body results",
    "Entry": "symbols input_count outputs requirements arena_bytes argument_count dispatches work",
    "Requirement": "violation message extents",
    "Dispatch": "kernel groups arguments symbols",
    "Work": "kernel launches operations bytes",
}
_STEPS = ("Call", "Measure", "Branch", "Repeat", "While")
_OPERATIONS_PER_CYCLE = 16


def upgraded(file: Any) -> Any:
    match file:
        case {"module": {"functions": functions, "entries": entries, **rest}}:
            tables = _Tables()
            module = {"functions": tables.read(functions), "graphs": tables.read(entries), **rest}
            return file | {
                "module": module | {"formulas": tables.formulas, "tensors": tables.tensors}
            }
    raise ValidationError("it lacks its functions or its graphs")


class _Tables:
    def __init__(self) -> None:
        self.formulas: list[dict[str, Any]] = []
        self.tensors: list[dict[str, Any]] = []
        self._numbers: dict[int, int] = {}

    def _formula(self, op: str, *operands: Any, **name: Any) -> list[int]:
        self.formulas.append({"op": op, "operands": operands, **name})
        return [len(self.formulas) - 1]

    def read(self, data: Any) -> Any:
        match data:
            case ["list", *items]:
                return list(map(self.read, items))
            case ["symbol", name]:
                return self._formula("symbol", name=name)
            case ["tensor", int(number), ["type", name], shape]:
                if number not in self._numbers:
                    self.tensors.append({"type": name, "shape": self.read(shape)})
                    self._numbers[number] = len(self.tensors) - 1
                return self._numbers[number]
            case ["Place", *parts]:
                return list(map(self.read, parts))
            case [str(kind), *parts] if kind in _FORMULAS:
                return self._formula(kind, *map(self.read, parts))
            case [str(kind), *parts] if kind in _FIELDS:
                return self._record(kind, parts)
            case [*_]:
                raise ValidationError(f"{quote(str(data[:1]))} is no kind, or has the wrong parts")
        return data

    def _record(self, kind: str, parts: list[Any]) -> dict[str, Any]:
        names = _FIELDS[kind].split()
        expect(len(parts) <= len(names), f"{quote(kind)} has too many parts")
        record = {name: self._field(name, part) for name, part in zip(names, parts, strict=False)}
        if kind in _STEPS:
            record["type"] = kind.lower()
        if kind == "While":
            record["counter"] = ""
        if kind == "Entry" and isinstance(record.get("work"), list):
            record["cycles"] = self._cycles(record["work"])
        return record

    def _field(self, name: str, part: Any) -> Any:
        match name, part:
            case "symbol" | "counter", ["symbol", text]:
                return text
            case "symbols", ["list", *items]:
                return [self._field("symbol", item) for item in items]
            case "source" | "condition" | "count", _:
                return {"tensor": self.read(part)}
        return self.read(part)

    def _cycles(self, work: list[Any]) -> list[int]:
        amounts = (
            self._formula("mul", each.get("launches"), each.get(figure))
            for each in work
            if isinstance(each, dict)
            for figure in ("operations", "bytes")
        )
        return self._formula("floordiv", self._formula("add", 0, *amounts), _OPERATIONS_PER_CYCLE)
