"""What keeps an index in range, so that a load needs no check at each element."""

from __future__ import annotations

from collections.abc import Sequence

from tilefit.ir.dtypes import I64, U64
from tilefit.ir.index import Axis, Index, at_most, by_variable, in_range, terms
from tilefit.ir.scalar import Apply, Bound, Checked, Const, Scalar, as_index, cast, dynamic, within
from tilefit.ir.serial import Argument
from tilefit.ir.term import Term, find, rewrite
from tilefit.ops.builder import fail


def _unsigned_index(value: Scalar) -> Index | None:
    if isinstance(value, Const):
        return int(value.value) if value.value < 1 << 62 else None
    is_cast = isinstance(value, Apply) and value.op == "cast"
    return as_index(value.operands[0]) if is_cast and isinstance(value, Apply) else None


def bounds_of(condition: Scalar) -> list[Bound]:
    """The bounds that say the same as unsigned comparisons of indices; else none."""
    match condition:
        case Apply("and", operands):
            left, right = map(bounds_of, operands)
            return list(dict.fromkeys(left + right)) if left and right else []
        case Apply("lt", operands) if operands[0].dtype is U64:
            index, extent = map(_unsigned_index, operands)
            if index is not None and extent is not None and at_most(0, extent):
                return [] if not isinstance(extent, int) and extent.free else [(index, extent)]
    return []


def only_if(condition: Scalar, value: Scalar) -> Scalar:
    """Keep a branch's checks from firing where the other branch is taken."""
    guard = [(dynamic(cast(~condition, I64), 2), 1)]

    def step(term: Term) -> Term | None:
        if not find(Checked, term):
            return term
        if find(Argument, condition):
            fail("a branch on an accumulator cannot hold an index that needs a check")
        accumulators = find(Argument, term)  # which must stay outside the guard
        return within(guard, term, 0) if isinstance(term, Scalar) and not accumulators else None

    return rewrite(value, step)


def exact_range(index: Index) -> tuple[Index, Index] | None:
    """The least and the greatest value, if each loop moves the index steadily one way."""
    steps = dict(by_variable(index))
    low = high = steps.pop((), 0)
    for (loop, *others), step in steps.items():
        if others or not isinstance(loop, Axis):
            return None
        if at_most(0, step):
            high += step * (loop.extent - 1)
        elif at_most(step, 0):
            low += step * (loop.extent - 1)
        else:
            return None
    return low, high


def keeps_inside(bounds: Sequence[Bound], index: Index, extent: Index) -> bool:
    """Whether a bound proves the index in range, once it is written in terms of what is bounded."""
    for bounded, limit in bounds:
        for atoms, k in terms(bounded).items():
            if len(atoms) == 1 and abs(k) == 1 and atoms[0].free:
                solved = (Axis("bounded", limit) - bounded) * k + atoms[0]
                if in_range(rewrite(index, {atoms[0]: solved}.get), extent):
                    return True
        start = index - bounded
        if in_range(start + Axis("bounded", limit), extent):
            return True
    return False
