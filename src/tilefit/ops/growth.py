"""Keeps the formulas of extents short, however many layers build on them."""

from __future__ import annotations

from functools import lru_cache

from tilefit.ir import index as ix
from tilefit.ir.index import Index, Symbol
from tilefit.ir.term import find, rewrite

LONGEST_EXTENT = 40  # in operations and operands; a longer formula gets a name
MOST_OPTIONS = 8  # of a broadcast, likewise
_MOST_CASES = 1024
_MOST_BOUND = 1 << 16


@lru_cache(maxsize=1 << 12)
def length_of(index: Index) -> int:
    """Of the formula as it is written out."""
    if isinstance(index, ix.Sum):
        return sum(max(sum(map(length_of, atoms)), 1) + 1 for atoms, _ in index.items)
    return 1 if isinstance(index, int) else 1 + sum(map(length_of, index.children))


def rough_range(extent: Index) -> tuple[int, int]:
    """Exact bounds would differ from layer to layer, and so would the kernels."""
    least, most = ix.interval(extent)
    most = (1 << max(most, 2).bit_length()) - 1
    return min(max(least, 0), 2), most if most < _MOST_BOUND else ix.MAX_DYNAMIC_EXTENT


@lru_cache(maxsize=1 << 10)
def without_choices(extent: Index) -> Index:
    """A plain polynomial, if the minima, maxima and broadcasts of one symbol cancel out.

    The lengths of `x[:1]` and `x[:-1]` do. Past their constants each choice is decided, which gives
    the polynomial, and the few smaller values are tried one by one.
    """
    choices = find(ix.Choice, extent)
    symbols = find(Symbol, *choices)
    if len(symbols) != 1:
        return extent
    symbol, options = symbols[0], (option for choice in choices for option in choice.options)
    far = 2 + 2 * max(abs(ix.terms(option).get((), 0)) for option in options)
    if far > _MOST_CASES or not symbol.least < far < symbol.most:
        return extent
    large = Symbol(symbol.name, far, symbol.most)
    plain = rewrite(rewrite(extent, {symbol: large}.get), {large: symbol}.get)
    gap = extent - plain
    differs = (rewrite(gap, {symbol: value}.get) != 0 for value in range(symbol.least, far))
    return extent if find(ix.Choice, plain) or any(differs) else plain
