"""What the extents of one call mean for a graph, on any device."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from tilefit.errors import Error
from tilefit.ir.dtypes import Array, type_text
from tilefit.ir.index import Symbol, evaluate
from tilefit.ir.program import Entry
from tilefit.ir.term import find


@dataclass(frozen=True)
class Sizes:
    outputs: list[tuple[int, ...]]
    arena_bytes: int


def resolve_sizes(entry: Entry, extents: Sequence[int]) -> Sizes:
    """What follows from the values of the entry's symbols, once they meet its requirements."""
    values = dict(zip(entry.symbols, extents, strict=True))
    for need in entry.requirements:
        if evaluate(need.violation, values):
            sizes = ", ".join(
                f"{symbol} = {values[symbol]}" for symbol in find(Symbol, need.violation)
            )
            problem = need.describe(evaluate(extent, values) for extent in need.extents)
            raise Error(f"the model cannot run with {sizes or 'these inputs'}\n  {problem}")
    shapes = [tuple(evaluate(extent, values) for extent in x.shape) for x in entry.outputs]
    return Sizes(shapes, evaluate(entry.arena_bytes, values))


def new_result(shape: tuple[int, ...], dtype: np.dtype[Any]) -> Array:
    try:
        return np.empty(shape, dtype)
    except (MemoryError, ValueError):
        raise Error(f"there is not enough memory for {type_text(shape, dtype)}") from None
