"""Keeps the formulas of dynamic extents short, and simplifies them by the model's requirements."""

from __future__ import annotations

import itertools
import math
from collections import ChainMap
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field, replace
from functools import lru_cache

from tilefit.ir import index as ix
from tilefit.ir.evaluation import evaluate
from tilefit.ir.index import Index, Symbol
from tilefit.ir.names import as_declared
from tilefit.ir.term import find, rewrite

LONGEST_EXTENT = 40  # in operations and operands; a longer formula gets a name
MOST_OPTIONS = 8  # of a broadcast, likewise
_MOST_CASES = 1024
_MOST_BOUND = 1 << 16
_MOST_STEPS = 64  # by which one requirement raises a symbol's least value
_MOST_GUESSES = 64

# The first extent is never stretched to the second: that one is equal to it, or is 1.
Precedence = tuple[Index, Index]


@dataclass(frozen=True)
class Ties:
    """Which extents of one name the open blocks require to be equal, as a union-find forest.

    A root in `numbers` is required to be that number.
    """

    parents: ChainMap[Symbol, Symbol] = field(default_factory=ChainMap)
    numbers: ChainMap[Symbol, int] = field(default_factory=ChainMap)

    def inner(self) -> Ties:
        return Ties(self.parents.new_child(), self.numbers.new_child())

    def root(self, symbol: Symbol) -> Symbol:
        while symbol in self.parents:
            parent = self.parents[symbol]
            self.parents[symbol] = above = self.parents.get(parent, parent)
            symbol = above
        return symbol

    def canonical(self, index: Index) -> Index:
        if not any(self.parents.maps):
            return index
        return rewrite(index, lambda x: self.root(x) if isinstance(x, Symbol) else None)

    def settled(self, index: Index) -> Index:
        """As `canonical`, and with the numbers."""
        return rewrite(self.canonical(index), self.numbers.get)

    def given_equal(self, left: Index, right: Index) -> None:
        gap = self.canonical(left - right)
        symbols = sorted(find(Symbol, gap), key=lambda symbol: symbol.name)
        are_namesakes = len(symbols) == 2 and as_declared(symbols[0]) == as_declared(symbols[1])
        if are_namesakes and isinstance(ix.exact_quotient(gap, symbols[0] - symbols[1]), int):
            self.parents[symbols[1]] = symbols[0]


@dataclass(frozen=True)
class Facts:
    """They hold from the requirement that shows them to the end of its block."""

    least: Mapping[Symbol, int] = field(default_factory=dict)
    precedences: frozenset[Precedence] = frozenset()
    certain: frozenset[Precedence] = frozenset()  # the others are only likely

    def given_zero(self, violation: Index) -> Facts:
        symbols = find(Symbol, violation)
        if len(symbols) != 1:
            return self
        first = self.least.get(symbols[0], symbols[0].least)
        for value in range(first, first + _MOST_STEPS):
            if evaluate(violation, {symbols[0]: value}) == 0:
                return replace(self, least={**self.least, symbols[0]: value})
        return self

    def given_equal(self, left: Index, right: Index) -> Facts:
        """If only one outcome of their broadcasts makes them equal, the model counts on it."""
        fitting = equal_when(left, right)
        found = {
            (winner, other)
            for atom, winner in (fitting[0].items() if fitting else ())
            if all(outcome[atom] == winner for outcome in fitting)
            for other in atom.options
            if other != winner
        }
        if not found:
            return self
        # A Reshape's -1 takes up whatever a stretch adds.
        is_open = find(ix.Broadcast, *find(ix.Division, left - right))
        certain = self.certain if is_open else self.certain | found
        return replace(self, precedences=self.precedences | found, certain=certain)

    def simplified(self, index: Index) -> Index:
        """Without the minima and maxima that only guard against extents too small to be allowed."""
        least = {s: self.least[s] - s.least for s in find(Symbol, index) if s in self.least}
        if not any(least.values()) or not find(ix.Choice, index):
            return index
        # Shifted by so much, a symbol's own range starts at the least value.
        excess = rewrite(index, {s: s + n for s, n in least.items()}.get)
        return rewrite(excess, {s: s - n for s, n in least.items()}.get)


def options_of(extent: Index) -> tuple[Index, ...]:
    """The extents that it takes the value of."""
    return extent.options if isinstance(extent, ix.Choice) else (extent,)


def equal_when(left: Index, right: Index) -> list[dict[ix.Broadcast, Index]]:
    """The outcomes of their broadcasts under which two extents are sure to be equal."""
    gap = left - right
    atoms = find(ix.Broadcast, gap)
    if math.prod(len(atom.options) for atom in atoms) > _MOST_GUESSES:
        return []
    options = itertools.product(*(atom.options for atom in atoms))
    outcomes = (dict(zip(atoms, chosen, strict=True)) for chosen in options)
    return [outcome for outcome in outcomes if _chosen(gap, outcome) == 0]


def _chosen(index: Index, choices: Mapping[ix.Broadcast, Index]) -> Index:
    return rewrite(index, lambda x: _chosen(choices[x], choices) if x in choices else None)


def broadcast_extent(left: Index, right: Index, precedences: Collection[Precedence]) -> Index:
    result = ix.broadcast(left, right)
    if not isinstance(result, ix.Broadcast):
        return result
    kept = list(result.options)
    for option in result.options:
        if any((other, option) in precedences for other in kept):
            kept.remove(option)
    return ix.broadcast(*kept)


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
