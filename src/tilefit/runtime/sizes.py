"""What the extents of one call mean for a graph, on any device."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import Any, NamedTuple, NoReturn

import numpy as np

from tilefit.errors import Error
from tilefit.ir.dtypes import Array, type_text
from tilefit.ir.graph import Requirement
from tilefit.ir.index import Index, Shape, Symbol, evaluate
from tilefit.ir.program import Entry
from tilefit.ir.term import find
from tilefit.runtime.formulas import Formulas, tuple_of

Shapes = tuple[tuple[int, ...], ...]


class Sizes(NamedTuple):
    outputs: Shapes
    arena_bytes: int


def resolve_sizes(entry: Entry, extents: Sequence[int]) -> Sizes:
    return Sizes(*sizer(entry)(*extents))


def sizer(entry: Entry) -> Callable[..., tuple[Shapes, int]]:
    """From the values of the entry's symbols to its `Sizes`, once they meet its requirements."""
    shapes = tuple(tensor.shape for tensor in entry.outputs)
    return _sizer(entry.symbols, entry.requirements, shapes, entry.arena_bytes)


@lru_cache(256)
def _sizer(
    symbols: tuple[Symbol, ...],
    requirements: tuple[Requirement, ...],
    shapes: tuple[Shape, ...],
    arena_bytes: Index,
) -> Callable[..., tuple[Shapes, int]]:
    def refuse(number: int, extents: tuple[int, ...]) -> NoReturn:
        need, values = requirements[number], dict(zip(symbols, extents, strict=True))
        sizes = ", ".join(f"{s} = {values[s]}" for s in find(Symbol, need.violation))
        problem = need.describe(evaluate(extent, values) for extent in need.extents)
        raise Error(f"the model cannot run with {sizes or 'these inputs'}\n  {problem}")

    formulas = Formulas(symbols)
    parameters = list(formulas.names.values())
    for number, need in enumerate(requirements):
        violation = formulas.value(need.violation)
        formulas.lines.append(f"if {violation}: refuse({number}, {tuple_of(parameters)})")
    outputs = tuple_of(tuple_of(map(formulas.value, shape)) for shape in shapes)
    return formulas.function(parameters, f"{outputs}, {formulas.value(arena_bytes)}", refuse=refuse)


def new_result(shape: tuple[int, ...], dtype: np.dtype[Any]) -> Array:
    try:
        return np.empty(shape, dtype)
    except (MemoryError, ValueError):
        raise Error(f"there is not enough memory for {type_text(shape, dtype)}") from None
