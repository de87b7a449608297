"""What the extents of one call mean for a graph, on any device."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, NoReturn

import numpy as np

from tilefit.errors import Blame, Error
from tilefit.ir.dtypes import Array, type_text
from tilefit.ir.evaluation import evaluate
from tilefit.ir.graph import Requirement
from tilefit.ir.index import Symbol
from tilefit.ir.program import Entry
from tilefit.ir.term import find
from tilefit.runtime.system import check_memory

Shapes = tuple[tuple[int, ...], ...]


class Sizes(NamedTuple):
    outputs: Shapes
    arena_bytes: int


def resolve_sizes(entry: Entry, extents: Sequence[int]) -> Sizes:
    """What follows from the values of the entry's symbols, once they meet its requirements."""
    values = dict(zip(entry.symbols, extents, strict=True))
    for need in entry.requirements:
        if evaluate(need.violation, values):
            _refuse(need, values)
    shapes = (tuple([evaluate(n, values) for n in tensor.shape]) for tensor in entry.outputs)
    return Sizes(tuple(shapes), evaluate(entry.arena_bytes, values))


def _refuse(need: Requirement, values: Mapping[Symbol, int]) -> NoReturn:
    sizes = ", ".join(f"{symbol} = {values[symbol]}" for symbol in find(Symbol, need.violation))
    problem = need.describe(evaluate(extent, values) for extent in need.extents)
    raise Blame.EXTENTS.error(f"the model cannot run with {sizes or 'these inputs'}\n  {problem}")


def new_result(shape: tuple[int, ...], dtype: np.dtype[Any]) -> Array:
    try:
        check_memory(math.prod(shape) * dtype.itemsize)
        return np.empty(shape, dtype)
    except (Error, MemoryError, ValueError):
        raise Error(f"there is not enough memory for {type_text(shape, dtype)}") from None
