"""What keeps a running softmax in range.

Its weights are at most 1, so their sum of values may overflow where the mean would not. Halving
them, once for each bit in the count of keys, prevents that and changes no digit.
"""

from __future__ import annotations

from collections.abc import Sequence

from tilefit.ir.address import volume
from tilefit.ir.dtypes import F32, I32
from tilefit.ir.patterns.attention import Attention
from tilefit.ir.reduction import SOFTMAX, Reduce
from tilefit.ir.scalar import Apply, Scalar, bitcast, cast, const, index_value
from tilefit.ir.term import Term, find, rewrite
from tilefit.schedule.elementary import power_of_two


def halvings(found: Attention) -> Scalar:
    keys = volume(found.keys)
    if isinstance(keys, int):
        return const(keys.bit_length(), I32)
    return (bitcast(cast(cast(index_value(keys + 1), I32), F32), I32) >> 23) - 126


def _is_normalized(term: Term) -> bool:
    """Whether it has both the weighted sum and the sum of the weights."""
    return {1, 2} <= {each.pick for each in find(Reduce, term) if each.reducer is SOFTMAX}


def with_state(body: Scalar, state: Sequence[Scalar], halved: Scalar | None) -> Scalar:
    """The body in terms of the state, whose weights were `halved` so many times, if at all.

    It is proportional to the weighted sum up to where that is normalised, and is restored there.
    """
    largest, total, weighted = state

    def restored(value: Scalar) -> Scalar:
        return value if halved is None else value * power_of_two(halved)

    def still_halved(term: Term) -> Scalar | None:
        return (largest, restored(total), weighted)[term.pick] if isinstance(term, Reduce) else None

    def step(term: Term) -> Scalar | None:
        if isinstance(term, Reduce):
            return (largest, restored(total), restored(weighted))[term.pick]
        if not isinstance(term, Apply) or term.op not in ("mul", "div"):
            return None
        is_innermost = _is_normalized(term) and not any(map(_is_normalized, term.operands))
        return restored(rewrite(term, still_halved)) if is_innermost else None

    return rewrite(body, step)
