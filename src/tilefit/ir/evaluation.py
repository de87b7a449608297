"""An extent as a number: at given sizes, or at typical ones."""

from __future__ import annotations

import math
from collections.abc import Mapping
from functools import lru_cache

from tilefit.ir.index import Choice, Division, FloorDiv, Index, Max, Min, Sum, Symbol

_TYPICAL = 96
_LEAST_QUOTIENT = 24


def evaluate(index: Index, values: Mapping[Symbol, int]) -> int:
    """The value of an extent, given those of its symbols."""
    if isinstance(index, int):
        return index
    if isinstance(index, Symbol):
        return values[index]
    if isinstance(index, Sum):
        return sum(k * math.prod(evaluate(a, values) for a in atoms) for atoms, k in index.items)
    assert isinstance(index, Division | Choice), index
    numbers = [evaluate(child, values) for child in index.children]
    if isinstance(index, Min | Max):  # a decoder's every token comes here, so nothing is proved
        return min(numbers) if isinstance(index, Min) else max(numbers)
    result = index.rebuild(numbers)
    assert isinstance(result, int)
    return result


class _Typical(dict[Symbol, int]):
    def __missing__(self, symbol: Symbol) -> int:
        return min(max(_TYPICAL, symbol.least), symbol.most)


TYPICAL_EXTENTS: Mapping[Symbol, int] = _Typical()


@lru_cache(1 << 12)
def estimate(extent: Index) -> int:
    """A typical value, for choices that affect only speed.

    A model that divides an extent by much is given inputs large enough to leave some of it.
    """
    if isinstance(extent, int):
        return extent
    if isinstance(extent, Sum):
        return sum(k * math.prod(map(estimate, atoms)) for atoms, k in extent.items)
    if isinstance(extent, Division | Choice):
        value = extent.rebuild([estimate(child) for child in extent.children])
        assert isinstance(value, int)
        if isinstance(extent, Min) and not any(isinstance(x, int) for x in extent.options):
            value -= value // 3  # so that a slice from there on is not taken to be empty
        elif isinstance(extent, FloorDiv):
            value = max(value, _LEAST_QUOTIENT)
        least, most = extent.interval
        return min(max(value, least), most)
    return evaluate(extent, TYPICAL_EXTENTS)
