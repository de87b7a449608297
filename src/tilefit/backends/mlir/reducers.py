"""Spells the reducers that carry several values as plain ones, which any compiler may reorder."""

from __future__ import annotations

from functools import cache

from tilefit.ir.dtypes import I64
from tilefit.ir.reduction import ARGMAX, ARGMIN, MAX, MIN, SOFTMAX, SUM, Reduce, softmax_shift
from tilefit.ir.scalar import Apply, Const, Scalar, apply, is_nan, select
from tilefit.ir.term import Term, find, rewrite


def with_plain_reducers(body: Scalar) -> tuple[Scalar, list[Scalar]]:
    """Also the terms that must be tensors of their own for attention to be recognised again."""
    stored: list[Scalar] = []

    @cache
    def step(term: Term) -> Scalar | None:
        if not isinstance(term, Reduce) or term.reducer not in (ARGMAX, ARGMIN, SOFTMAX):
            return None
        first, *rest = (rewrite(value, step) for value in term.values)
        best = Reduce(MIN if term.reducer is ARGMIN else MAX, term.axes, (first,), 0)
        if term.pick == 0:
            return best
        if term.reducer is SOFTMAX:
            power, factor = apply("exp", first - softmax_shift(best)), rest[term.pick - 1]
            stored.extend(x for x in (first, power) if isinstance(x, Apply))
            is_one = isinstance(factor, Const) and factor.value == 1
            return Reduce(SUM, term.axes, (power if is_one else power * factor,), 0)
        wins = apply("eq", first, best)
        wins = wins | is_nan(first) if first.dtype.is_float else wins
        return Reduce(MIN, term.axes, (select(wins, rest[0], I64.highest),), 0)

    totals = find(Reduce, body)
    if not any(total.reducer in (ARGMAX, ARGMIN, SOFTMAX) for total in totals):
        return body, stored
    body = rewrite(body, step)
    for total in totals:
        if total.reducer is SOFTMAX and total.pick == 2:
            body = _normalized_first(body, rewrite(total, step), stored)
    return body, stored


def _normalized_first(body: Scalar, weighted: Scalar, stored: list[Scalar]) -> Scalar:
    """Moves the factors of a row from the weighted sum onto the weights, as a softmax has them."""
    assert isinstance(weighted, Reduce)
    product = weighted.values[0]
    if not isinstance(product, Apply) or product.op != "mul":
        return body
    power, value = product.operands
    terms = find(Scalar, body)
    last: Scalar = weighted
    while len(users := [x for x in terms if last in x.children]) == 1:
        if not _scales(users[0], last, power):
            break
        last = users[0]
    if last is weighted:
        return body
    weights = rewrite(last, {weighted: power}.get)
    stored.append(weights)
    return rewrite(body, {last: Reduce(SUM, weighted.axes, (weights * value,), 0)}.get)


def _scales(term: Scalar, part: Scalar, power: Scalar) -> bool:
    """Whether `term` is `part` times something that only the row changes."""
    if not isinstance(term, Apply) or term.operands.count(part) != 1:
        return False
    others = [x for x in term.operands if x is not part]
    if not all(x.free <= power.free for x in others):
        return False
    if term.op == "select":
        is_zero = isinstance(others[-1], Const) and others[-1].value == 0
        return is_zero and term.operands[0] is not part
    is_linear = term.op == "mul" or (term.op == "div" and term.operands[0] is part)
    return is_linear and bool(find(Reduce, *others))
