"""Extents as Python functions, so that a call with new sizes walks no expression."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from typing import Any

from tilefit.ir import index as ix
from tilefit.ir.index import Index, Symbol

_LONGEST_SUM = 32  # Python's parser nests a level for each plus sign


def tuple_of(items: Iterable[str]) -> str:
    return f"({''.join(f'{item}, ' for item in items)})"


class Formulas:
    """Writes a function's body. Its text holds only numbers and names that are made here."""

    def __init__(self, symbols: Sequence[Symbol] = ()) -> None:
        self.names: dict[Index, str] = {symbol: f"s{n}" for n, symbol in enumerate(symbols)}
        self.lines: list[str] = []
        self._objects: dict[str, Any] = {}

    def name_for(self, thing: object) -> str:
        name = f"o{len(self._objects)}"
        self._objects[name] = thing
        return name

    def value(self, index: Index) -> str:
        if isinstance(index, int):
            return f"({index:d})"
        if index not in self.names:
            formula = self._formula(index)
            self.names[index] = f"s{len(self.names)}"
            self.lines.append(f"{self.names[index]} = {formula}")
        return self.names[index]

    def _formula(self, index: ix.Expr) -> str:
        match index:
            case ix.Sum(items):
                parts = ["*".join([self.value(k), *map(self.value, atoms)]) for atoms, k in items]
                is_short = len(parts) <= _LONGEST_SUM
                return " + ".join(parts) if is_short else f"sum({tuple_of(parts)})"
            case ix.Division(dividend, divisor):
                operator = "//" if isinstance(index, ix.FloorDiv) else "%"
                return f"{self.value(dividend)} {operator} ({self.value(divisor)} or 1)"
            case ix.Broadcast(options):
                *firsts, last = map(self.value, options)
                return "".join(f"{first} if {first} != 1 else " for first in firsts) + last
        assert isinstance(index, ix.Min | ix.Max), index
        return ("min" if isinstance(index, ix.Min) else "max") + tuple_of(
            map(self.value, index.options)
        )

    def function(self, parameters: Iterable[str], result: str) -> Callable[..., Any]:
        body = "".join(f" {line}\n" for line in (*self.lines, f"return {result}"))
        exec(f"def formulas({', '.join(parameters)}):\n{body}", self._objects)
        function: Callable[..., Any] = self._objects.pop("formulas")
        return function
