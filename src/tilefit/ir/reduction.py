"""Reductions. They are scalar expressions too, so all fusion is substitution."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

from tilefit.ir.cached import cached_property
from tilefit.ir.dtypes import BOOL, I64, DType
from tilefit.ir.index import Axis, Index
from tilefit.ir.scalar import Scalar, apply, const, is_nan, select
from tilefit.ir.term import Term, with_fields

State = tuple[Scalar, ...]


@dataclass(frozen=True, eq=False)
class Reducer:
    """A way to combine values. Unless it is `in_order`, it is associative and commutative.

    One that is `in_order` only ever combines its state with the next values, whatever their types.
    """

    name: str
    identity: Callable[[DType], State]
    combine: Callable[[State, State], State]
    in_order: bool = False


@with_fields
class Reduce(Scalar):
    """Component `pick` of `values` combined over `axes`."""

    reducer: Reducer
    axes: tuple[Axis, ...]
    values: State
    pick: int

    @property
    def dtype(self) -> DType:
        return self.identities[self.pick].dtype

    @cached_property
    def identities(self) -> State:
        return self.reducer.identity(self.values[0].dtype)

    @property
    def children(self) -> Sequence[Scalar]:
        return self.values

    @property
    def extents(self) -> Sequence[Index]:
        return [axis.extent for axis in self.axes]

    def rebuild(self, children: Sequence[Any]) -> Scalar:
        return Reduce(self.reducer, self.axes, tuple(children), self.pick)

    @cached_property
    def free(self) -> frozenset[Term]:
        inside = frozenset().union(*(value.free for value in self.values))
        return frozenset(term for term in inside if term.free.isdisjoint(self.axes))


def reduce(reducer: Reducer, axes: Sequence[Axis], values: State, pick: int = 0) -> Scalar:
    if axes:
        return Reduce(reducer, tuple(axes), values, pick)
    if reducer.in_order:
        return reducer.combine(reducer.identity(values[0].dtype), values)[pick]
    return values[pick]


def _simple(op: str, boolean_op: str, identity: Callable[[DType], float]) -> Reducer:
    return Reducer(
        op,
        lambda dtype: (const(identity(dtype), dtype),),
        lambda a, b: (apply(boolean_op if a[0].dtype is BOOL else op, a[0], b[0]),),
    )


def _arg_extreme(name: str, largest: bool) -> Reducer:
    """Carries (value, position). NaN beats every number, and the lower position wins a tie."""

    def identity(dtype: DType) -> State:
        return const(dtype.lowest if largest else dtype.highest, dtype), const(I64.highest, I64)

    def combine(a: State, b: State) -> State:
        wins = a[0] < b[0] if largest else b[0] < a[0]
        ties = apply("eq", a[0], b[0])
        if a[0].dtype.is_float:
            wins |= is_nan(b[0]) & ~is_nan(a[0])
            ties |= is_nan(b[0]) & is_nan(a[0])
        wins |= ties & (b[1] < a[1])
        return select(wins, b[0], a[0]), select(wins, b[1], a[1])

    return Reducer(name, identity, combine)


def max_number(a: Scalar, b: Scalar) -> Scalar:
    """The larger, where a NaN counts as missing."""
    return select((a < b) | is_nan(a), b, a)


def min_number(a: Scalar, b: Scalar) -> Scalar:
    return select((b < a) | is_nan(a), b, a)


def _ignoring_nan(pick: Callable[[Scalar, Scalar], Scalar]) -> Reducer:
    return Reducer(
        pick.__name__, lambda dtype: (const(math.nan, dtype),), lambda a, b: (pick(a[0], b[0]),)
    )


def softmax_shift(largest: Scalar) -> Scalar:
    """What a softmax subtracts. Scores of minus infinity throughout get weights of 0."""
    return select(largest <= -math.inf, 0, largest)


def _combine_softmax(a: State, b: State) -> State:
    largest = apply("max", a[0], b[0])
    left, right = (apply("exp", state[0] - softmax_shift(largest)) for state in (a, b))
    return largest, a[1] * left + b[1] * right, a[2] * left + b[2] * right


# Takes (score, 1, value). Carries the largest score, and the sums of the weights and of the
# weighted values, where a weight is exp(score - largest).
SOFTMAX = Reducer(
    "softmax",
    lambda dtype: (const(-math.inf, dtype), const(0, dtype), const(0, dtype)),
    _combine_softmax,
)
MAX_NUMBER, MIN_NUMBER = _ignoring_nan(max_number), _ignoring_nan(min_number)
SUM = _simple("add", "or", lambda dtype: 0)
PRODUCT = _simple("mul", "and", lambda dtype: 1)
MAX = _simple("max", "or", lambda dtype: dtype.lowest)
MIN = _simple("min", "and", lambda dtype: dtype.highest)
IN_ORDER = {x: replace(x, name=f"ordered_{x.name}", in_order=True) for x in (SUM, PRODUCT)}
ARGMAX = _arg_extreme("argmax", largest=True)
ARGMIN = _arg_extreme("argmin", largest=False)
