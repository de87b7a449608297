"""What the extents of one call mean for a graph, on any device."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from functools import lru_cache, partial
from typing import Any, NamedTuple, NoReturn

import numpy as np

from tilefit.errors import Error
from tilefit.ir.dtypes import Array, type_text
from tilefit.ir.evaluation import evaluate
from tilefit.ir.graph import Requirement
from tilefit.ir.index import Index, Shape, Symbol
from tilefit.ir.program import Entry
from tilefit.ir.term import find
from tilefit.runtime.formulas import Formulas, tuple_of
from tilefit.runtime.system import check_memory

Shapes = tuple[tuple[int, ...], ...]


class Sizes(NamedTuple):
    outputs: Shapes
    arena_bytes: int


def resolve_sizes(entry: Entry, extents: Sequence[int]) -> Sizes:
    """What follows from the values of the entry's symbols, once they meet its requirements."""
    shapes = tuple(tensor.shape for tensor in entry.outputs)
    size = _sizer(entry.symbols, entry.requirements, shapes, entry.arena_bytes)
    return Sizes(*size(dict(zip(entry.symbols, extents, strict=True))))


@lru_cache(256)
def _sizer(
    symbols: tuple[Symbol, ...],
    requirements: tuple[Requirement, ...],
    shapes: tuple[Shape, ...],
    arena_bytes: Index,
) -> Callable[..., tuple[Shapes, int]]:
    formulas = checked_formulas(symbols, requirements)
    outputs = tuple_of(tuple_of(map(formulas.value, shape)) for shape in shapes)
    return formulas.function(["known"], f"{outputs}, {formulas.value(arena_bytes)}")


def checked_formulas(symbols: Sequence[Symbol], requirements: Sequence[Requirement]) -> Formulas:
    """The start of a function, whose parameter `known` maps symbols to their values."""
    formulas = Formulas(symbols)
    formulas.lines += [f"{formulas.value(x)} = known[{formulas.name_for(x)}]" for x in symbols]
    for need in requirements:
        violation, refuse = formulas.value(need.violation), partial(_refuse, need)
        formulas.lines.append(f"if {violation}: {formulas.name_for(refuse)}(known)")
    return formulas


def _refuse(need: Requirement, values: Mapping[Symbol, int]) -> NoReturn:
    sizes = ", ".join(f"{symbol} = {values[symbol]}" for symbol in find(Symbol, need.violation))
    problem = need.describe(evaluate(extent, values) for extent in need.extents)
    raise Error(f"the model cannot run with {sizes or 'these inputs'}\n  {problem}")


def new_result(shape: tuple[int, ...], dtype: np.dtype[Any]) -> Array:
    try:
        check_memory(math.prod(shape) * dtype.itemsize)
        return np.empty(shape, dtype)
    except (Error, MemoryError, ValueError):
        raise Error(f"there is not enough memory for {type_text(shape, dtype)}") from None
