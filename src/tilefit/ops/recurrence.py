"""Recurrences: steps that each need the one before."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from tilefit.ir.graph import Tensor
from tilefit.ir.index import Index
from tilefit.ops.loops import for_each
from tilefit.ops.movement import stack

_MOST_UNROLLED = 4


def recur(
    count: Index, initial: Sequence[Tensor], step: Callable[..., Sequence[Tensor]]
) -> list[Tensor]:
    """As `for_each`, but a few steps are unrolled, so that they fuse with their neighbours."""
    if not isinstance(count, int) or not 0 < count <= _MOST_UNROLLED:
        return for_each(count, initial, step)
    carried, rounds = len(initial), [step(0, *initial)]
    for number in range(1, count):
        rounds.append(step(number, *rounds[-1][:carried]))
    outputs = zip(*(each[carried:] for each in rounds), strict=True)
    stacks = (stack(each, 0) for each in outputs)
    return [*rounds[-1][:carried], *stacks]
