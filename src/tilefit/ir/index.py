"""Integer expressions, for symbolic extents and for the indices into them.

An `Index` is a plain `int`, or a polynomial over atoms in one canonical form. Every atom knows its
own range, so expressions simplify as they are built, with no context.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from functools import lru_cache
from typing import Any, TypeAlias

from tilefit.errors import LimitError
from tilefit.ir.cached import cached_property
from tilefit.ir.limits import LONGEST_FORMULA, MOST_FACTORS, MOST_TERMS
from tilefit.ir.term import Term, with_fields

MAX_DYNAMIC_EXTENT = 2**31 - 1
_REMEMBERED = 1 << 12  # results of each operation. Layers and kernels repeat their indices
_MOST_CASES = 256  # that one comparison tries
_TOO_LONG = "the formula for an extent or an index grows too long; fix some extents with --shape"

Index: TypeAlias = "int | Expr"
Shape: TypeAlias = "tuple[Index, ...]"
Monomial: TypeAlias = "tuple[Atom, ...]"
Polynomial: TypeAlias = "dict[Monomial, int]"


class Expr(Term):
    items: tuple[tuple[Monomial, int], ...]  # its polynomial

    def __add__(self, other: Index) -> Index:
        return _add(self, other) if other else self

    __radd__ = __add__

    def __sub__(self, other: Index) -> Index:
        return self + -other

    def __rsub__(self, other: Index) -> Index:
        return total((other, -self))

    def __neg__(self) -> Index:
        return self * -1

    def __mul__(self, other: Index) -> Index:
        return self if other == 1 else _multiply(self, other)

    __rmul__ = __mul__

    def __floordiv__(self, other: Index) -> Index:
        return floordiv(self, other)

    def __rfloordiv__(self, other: Index) -> Index:
        return floordiv(other, self)

    def __mod__(self, other: Index) -> Index:
        return mod(self, other)

    def __rmod__(self, other: Index) -> Index:
        return mod(other, self)

    def __repr__(self) -> str:
        return self.text

    @cached_property
    def text(self) -> str:
        """Also the sort key of the canonical form, which therefore is the same in every run."""
        text = self.format([str(child) for child in self.children])
        if len(text) > LONGEST_FORMULA:
            raise LimitError(_TOO_LONG)
        return text

    def format(self, children: list[str]) -> str:
        return f"{type(self).__name__.lower()}({', '.join(children)})"

    @cached_property
    def interval(self) -> tuple[int, int]:
        """The least and greatest value, as numbers."""
        raise NotImplementedError

    @cached_property
    def bounds(self) -> tuple[Index, Index]:
        """The least and greatest value, in terms of symbols."""
        return self.interval if self.free else (self, self)


class Atom(Expr):
    """Whatever a polynomial cannot see into."""

    @property
    def items(self) -> tuple[tuple[Monomial, int], ...]:  # type: ignore[override]
        return (((self,), 1),)


@with_fields
class Symbol(Atom):
    """An extent that is known only when the model is called.

    Expressions rely on its range, so whatever gives it a value checks that.
    """

    name: str
    least: int = 0
    most: int = MAX_DYNAMIC_EXTENT

    @staticmethod
    def identity(fields: tuple[Any, ...]) -> Hashable:
        return fields + (0, MAX_DYNAMIC_EXTENT)[len(fields) - 1 :]

    def admits(self, value: int) -> bool:
        return self.least <= value <= self.most

    def format(self, children: list[str]) -> str:
        return self.name if self.name.isidentifier() else repr(self.name)

    @cached_property
    def interval(self) -> tuple[int, int]:
        return self.least, self.most


class Ranged(Atom):
    """An atom that takes values from 0 to below its extent."""

    extent: Index

    @property
    def extents(self) -> Sequence[Index]:
        return (self.extent,)

    @cached_property
    def interval(self) -> tuple[int, int]:
        return 0, max(interval(self.extent)[1] - 1, 0)

    @cached_property
    def bounds(self) -> tuple[Index, Index]:
        return 0, self.extent - 1 if self.extent != 0 else 0


@with_fields
class Axis(Ranged):
    """A dimension of an iteration space."""

    name: str
    extent: Index

    def format(self, children: list[str]) -> str:
        return f"${self.name}"

    @cached_property
    def free(self) -> frozenset[Term]:
        return frozenset((self,))


@with_fields
class Sum(Expr):
    items: tuple[tuple[Monomial, int], ...]

    @cached_property
    def children(self) -> Sequence[Atom]:
        return tuple({atom: None for monomial, _ in self.items for atom in monomial})

    @cached_property
    def groups(self) -> Mapping[Monomial, Index]:
        if all(atom.free for atom in self.children):
            return dict(self.items)
        groups: dict[Monomial, Polynomial] = {}
        for atoms, k in self.items:
            varying = tuple(atom for atom in atoms if atom.free)
            groups.setdefault(varying, {})[tuple(atom for atom in atoms if not atom.free)] = k
        return {varying: polynomial(items) for varying, items in groups.items()}

    def rebuild(self, children: Sequence[Any]) -> Index:
        return _with_children(self, *children)

    def format(self, children: list[str]) -> str:
        names = dict(zip(self.children, children, strict=True))
        text = ""
        for atoms, k in self.items:
            factors = [names[atom] for atom in atoms]
            if abs(k) != 1 or not atoms:
                factors.append(str(abs(k)))
            text += (" - " if k < 0 else " + ") + "*".join(factors)
        return text[3:] if text[1] == "+" else "-" + text[3:]

    @cached_property
    def interval(self) -> tuple[int, int]:
        low = high = 0
        for atoms, k in self.items:
            span = (k, k)
            for atom in atoms:
                corners = [a * b for a in span for b in atom.interval]
                span = (min(corners), max(corners))
            low, high = low + span[0], high + span[1]
        return low, high

    @cached_property
    def bounds(self) -> tuple[Index, Index]:
        lows: list[Index] = []
        highs: list[Index] = []
        for atoms, k in self.items:
            if not any(atom.free for atom in atoms):
                low = high = polynomial({atoms: k})
            elif all(atom.interval[0] >= 0 for atom in atoms):
                low, high = (product([atom.bounds[end] for atom in atoms]) * k for end in (0, 1))
                low, high = (low, high) if k > 0 else (high, low)
            else:
                low, high = interval(polynomial({atoms: k}))
            lows.append(low)
            highs.append(high)
        return total(lows), total(highs)


@with_fields
class Division(Atom):
    """The divisor is never negative. Zero, as an empty tensor gives it, counts as one."""

    dividend: Index
    divisor: Index

    @property
    def children(self) -> Sequence[Index]:
        return self.dividend, self.divisor


class FloorDiv(Division):
    def rebuild(self, children: Sequence[Any]) -> Index:
        return floordiv(*children)

    @cached_property
    def interval(self) -> tuple[int, int]:
        corners = [a // max(b, 1) for a in interval(self.dividend) for b in interval(self.divisor)]
        return min(corners), max(corners)

    @cached_property
    def bounds(self) -> tuple[Index, Index]:
        if not self.free or _varies(self.divisor):
            return super().bounds
        high = bounds(self.dividend)[1]
        whole = exact_quotient(high + 1, self.divisor)
        return self.interval[0], floordiv(high, self.divisor) if whole is None else whole - 1


class Mod(Division):
    def rebuild(self, children: Sequence[Any]) -> Index:
        return mod(*children)

    @cached_property
    def interval(self) -> tuple[int, int]:
        return 0, max(interval(self.divisor)[1] - 1, 0)

    @cached_property
    def bounds(self) -> tuple[Index, Index]:
        return (0, bounds(self.divisor)[1] - 1) if self.free else (self, self)


@with_fields
class Choice(Atom):
    """An atom whose value is one of its options."""

    options: tuple[Index, ...]

    @property
    def children(self) -> Sequence[Index]:
        return self.options

    @cached_property
    def interval(self) -> tuple[int, int]:
        lows, highs = zip(*map(interval, self.options), strict=True)
        pick_low = max if isinstance(self, Max) else min
        pick_high = min if isinstance(self, Min) else max
        return pick_low(lows), pick_high(highs)


class Min(Choice):
    def rebuild(self, children: Sequence[Any]) -> Index:
        return minimum(*children)


class Max(Choice):
    def rebuild(self, children: Sequence[Any]) -> Index:
        return maximum(*children)


class Broadcast(Choice):
    """The extent that its options broadcast to: the first that is not one."""

    def rebuild(self, children: Sequence[Any]) -> Index:
        return broadcast(*children)


def terms(index: Index) -> Polynomial:
    if isinstance(index, int):
        return {(): index} if index else {}
    return dict(index.items)


def split_constant(index: Index) -> tuple[Index, int]:
    """All other terms, and the constant one."""
    if isinstance(index, int):
        return 0, index
    atoms, k = index.items[-1]
    return (index, 0) if atoms else (_ordered(index.items[:-1]), k)


def _rank(item: tuple[Monomial, int]) -> list[str]:
    atoms = item[0]
    return [atoms[0].text] if len(atoms) == 1 else [atom.text for atom in atoms]


def polynomial(items: Mapping[Monomial, int]) -> Index:
    kept = [item for item in items.items() if item[1] and item[0]]
    if len(kept) > 1:
        kept.sort(key=_rank)
    if constant := items.get(()):
        kept.append(((), constant))
    return _ordered(tuple(kept))


def _ordered(items: tuple[tuple[Monomial, int], ...]) -> Index:
    """From items that are in the canonical order, and none of them zero."""
    if len(items) > 1:
        return Sum(items)
    if not items:
        return 0
    atoms, k = items[0]
    return k if not atoms else atoms[0] if k == 1 and len(atoms) == 1 else Sum(items)


@lru_cache(_REMEMBERED)
def _add(index: Expr, other: Index) -> Index:
    if not isinstance(other, int):
        return total((index, other))
    items = index.items
    if not items[-1][0]:  # a constant comes last
        items, other = items[:-1], other + items[-1][1]
    return _ordered((*items, ((), int(other))) if other else items)


@lru_cache(_REMEMBERED)
def _multiply(index: Expr, other: Index) -> Index:
    if isinstance(other, int):
        return _ordered(tuple([(atoms, k * other) for atoms, k in index.items])) if other else 0
    if len(index.items) * len(other.items) > MOST_TERMS:
        raise LimitError(_TOO_LONG)
    result: Polynomial = {}
    for left, a in index.items:
        for right, b in other.items:
            both = tuple(sorted(left + right, key=str)) if left and right else left or right
            if len(both) > MOST_FACTORS:
                raise LimitError(_TOO_LONG)
            result[both] = result.get(both, 0) + a * b
    return polynomial(result)


@lru_cache(_REMEMBERED)
def _with_children(index: Sum, *children: Index) -> Index:
    new = dict(zip(index.children, children, strict=True))
    result: Polynomial = {}
    for atoms, k in index.items:
        value = new[atoms[0]] if len(atoms) == 1 else product([new[atom] for atom in atoms])
        for others, factor in (((), value),) if isinstance(value, int) else value.items:
            result[others] = result.get(others, 0) + k * factor
    return polynomial(result)


def total(parts: Iterable[Index]) -> Index:
    result: Polynomial = {(): 0}
    for part in parts:
        if isinstance(part, int):
            result[()] += part
            continue
        for atoms, k in part.items:
            result[atoms] = result.get(atoms, 0) + k
    return polynomial(result)


def product(factors: Iterable[Index]) -> Index:
    result: Index = 1
    for factor in factors:
        result = result * factor
    return result


def interval(index: Index) -> tuple[int, int]:
    return (index, index) if isinstance(index, int) else index.interval


def bounds(index: Index) -> tuple[Index, Index]:
    return (index, index) if isinstance(index, int) else index.bounds


@lru_cache(_REMEMBERED)
def at_most(small: Index, large: Index) -> bool:
    """Whether `small <= large` is certain."""
    gap = large - small
    if interval(gap)[0] >= 0:
        return True
    gap = bounds(gap)[0]
    if interval(gap)[0] >= 0:
        return True
    alone = ((atoms[0], k) for atoms, k in terms(gap).items() if len(atoms) == 1)
    choices = [(atom, k) for atom, k in alone if isinstance(atom, Min | Max)]
    if not choices or math.prod(len(atom.options) for atom, _ in choices) > _MOST_CASES:
        return False
    atom, k = choices[0]
    cases = (at_most(0, gap + (option - atom) * k) for option in atom.options)
    return any(cases) if isinstance(atom, Max) == (k > 0) else all(cases)


@lru_cache(_REMEMBERED)
def in_range(index: Index, extent: Index) -> bool:
    return at_most(0, index) and at_most(index + 1, extent)


def exact_quotient(dividend: Index, divisor: Index) -> Index | None:
    """Polynomial long division; None if it leaves a remainder."""
    if divisor == 0:
        return None
    if isinstance(divisor, int):
        items = terms(dividend).items()
        is_exact = not any(k % divisor for _, k in items)
        return _ordered(tuple([(atoms, k // divisor) for atoms, k in items])) if is_exact else None

    def leading(index: Index) -> tuple[Monomial, int]:
        return min(terms(index).items(), key=lambda item: (-len(item[0]), list(map(str, item[0]))))

    factors, scale = leading(divisor)
    quotient: Index = 0
    while dividend != 0:
        atoms, k = leading(dividend)
        if k % scale or any(atoms.count(atom) < factors.count(atom) for atom in factors):
            return None
        left = list(atoms)
        for atom in factors:
            left.remove(atom)
        step = polynomial({tuple(left): k // scale})
        quotient, dividend = quotient + step, dividend - step * divisor
    return quotient


def _varies(index: Index) -> bool:
    return not isinstance(index, int) and bool(index.free)


def by_variable(index: Index) -> Mapping[Monomial, Index]:
    """Group terms by their varying atoms; the coefficients hold only symbols."""
    if isinstance(index, Sum):
        return index.groups
    if isinstance(index, Atom) and index.free:
        return {(index,): 1}
    return {(): index} if index != 0 else {}


def _take_multiples(index: Index, divisor: Index) -> tuple[Index, Index]:
    """`index` as `quotient * divisor + rest`, with as much in the quotient as is plain to see."""
    if isinstance(divisor, int):
        whole = {m: k // divisor for m, k in terms(index).items() if not m or k % divisor == 0}
        quotient = polynomial(whole)
    else:
        parts = ((m, exact_quotient(k, divisor)) for m, k in by_variable(index).items())
        quotient = total(product(m) * k for m, k in parts if k is not None)
    return quotient, index - quotient * divisor


def _divide(dividend: Index, divisor: Index) -> tuple[Index, Index]:
    if divisor in (0, 1):
        return dividend, 0
    if isinstance(dividend, int) and isinstance(divisor, int):
        return divmod(dividend, divisor)
    return _divide_expressions(dividend, divisor)


@lru_cache(_REMEMBERED)
def _divide_expressions(dividend: Index, divisor: Index) -> tuple[Index, Index]:
    quotient, rest = _take_multiples(dividend, divisor)
    if rest == 0 or in_range(rest, divisor):
        return quotient, rest
    # (f*x + y) // (f*d) is x // d when 0 <= y < f.
    for coefficient in by_variable(rest).values():
        factor = coefficient
        if isinstance(factor, int) and isinstance(divisor, int):
            factor = math.gcd(factor, divisor)
        smaller = exact_quotient(divisor, factor) if factor != 1 and at_most(0, factor) else None
        if smaller is not None and smaller != 1:
            x, y = _take_multiples(rest, factor)
            if y == 0 or in_range(y, factor):
                inner_quotient, inner_rest = _divide(x, smaller)
                return quotient + inner_quotient, inner_rest * factor + y
    offset = terms(rest).get((), 0)
    inner = rest - offset
    result: Index = FloorDiv(rest, divisor)
    remainder: Index = Mod(rest, divisor)
    if isinstance(inner, FloorDiv):
        result = floordiv(inner.dividend + offset * inner.divisor, inner.divisor * divisor)
    elif isinstance(inner, Mod) and exact_quotient(inner.divisor, divisor) is not None:
        remainder = mod(inner.dividend + offset, divisor)
    return quotient + result, remainder


def floordiv(dividend: Index, divisor: Index) -> Index:
    return _divide(dividend, divisor)[0]


def mod(dividend: Index, divisor: Index) -> Index:
    return _divide(dividend, divisor)[1]


def ceildiv(dividend: Index, divisor: Index) -> Index:
    return floordiv(dividend + divisor - 1, divisor)


def _flatten(kind: type[Choice], options: Iterable[Index]) -> list[Index]:
    flat = (o.options if isinstance(o, kind) else (o,) for o in options)
    return sorted(dict.fromkeys(option for group in flat for option in group), key=str)


@lru_cache(_REMEMBERED)
def _extreme(kind: type[Choice], options: tuple[Index, ...]) -> Index:
    def beats(a: Index, b: Index) -> bool:
        return at_most(a, b) if kind is Min else at_most(b, a)

    kept: list[Index] = []
    for option in _flatten(kind, options):
        if not any(beats(other, option) for other in kept):
            kept = [other for other in kept if not beats(option, other)] + [option]
    return kept[0] if len(kept) == 1 else kind(tuple(kept))


def minimum(*options: Index) -> Index:
    return _extreme(Min, options)


def maximum(*options: Index) -> Index:
    return _extreme(Max, options)


def clamp(index: Index, low: Index, high: Index) -> Index:
    return minimum(maximum(index, low), high)


def is_empty(extent: Index) -> Index:
    """1 where it holds, and 0 elsewhere."""
    return _less(extent, 1)


def _less(left: Index, right: Index) -> Index:
    return clamp(right - left, 0, 1)


# Each gives 1 where it holds, and 0 elsewhere.
COMPARISONS: dict[str, Callable[[Index, Index], Index]] = {
    "lt": _less,
    "gt": lambda x, y: _less(y, x),
    "le": lambda x, y: 1 - _less(y, x),
    "ge": lambda x, y: 1 - _less(x, y),
    "eq": lambda x, y: 1 - _less(x, y) - _less(y, x),
    "ne": lambda x, y: _less(x, y) + _less(y, x),
}


def broadcast(*extents: Index) -> Index:
    options = [extent for extent in _flatten(Broadcast, extents) if extent != 1]
    fixed = [extent for extent in options if isinstance(extent, int)]
    if fixed or len(options) <= 1:
        return (fixed or options or [1])[0]
    return Broadcast(tuple(options))
