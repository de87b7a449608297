"""The search for the fewest ops that still show a fault."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterator, Sequence
from functools import cache

from tilefit.tools.shrink.outline import Cut, Op, Outline

_STEPS_AROUND = (0, 1, 2)  # each widens the cut around the ops that a fault names by so many more


def reduce(outline: Outline, named: Sequence[Op], shows: Callable[[Cut], bool]) -> Iterator[Cut]:
    """Ever smaller cuts that show the fault, so the caller may stop at any time."""
    shows = cache(shows)
    starts = (
        (outline.cut(ops, made_up), made_up)
        for ops in _surroundings(outline, named)
        for made_up in (frozenset[str](), outline.constants)
    )
    start = next((pair for pair in starts if shows(pair[0])), None)
    if start is None:
        return
    best, made_up = start
    yield best
    size = len(chosen_ops(best, named))
    while True:
        size, before = max(size // 2, 1), best
        for best in _without_runs(outline, before, size, named, made_up, shows):
            yield best
        if size == 1 and best is before:
            break
    for name in best.made_up:
        cut = outline.cut(best.ops, set(best.made_up) - {name})
        if cut != best and shows(cut):
            yield (best := cut)


def chosen_ops(cut: Cut, named: Collection[Op]) -> list[Op]:
    """Those that are there for their own sake."""
    return [op for op in cut.ops if not op.is_helper or op in named]


def _surroundings(outline: Outline, named: Sequence[Op]) -> Iterator[Sequence[Op]]:
    ops = named
    for steps in _STEPS_AROUND if named else ():
        for _ in range(steps):
            ops = outline.with_neighbours(ops)
        yield ops
    ops = [op for op in outline.ops if not op.is_helper or op in named]
    yield [op for op in ops if not op.needs]  # a call would hold on to all of its function
    yield ops


def _without_runs(
    outline: Outline,
    best: Cut,
    size: int,
    named: Sequence[Op],
    made_up: Collection[str],
    shows: Callable[[Cut], bool],
) -> Iterator[Cut]:
    """Tries to do without each run of `size` ops. The last goes first, as no other needs it."""
    ops = chosen_ops(best, named)
    for end in range(len(ops), 0, -size):
        run = set(ops[max(end - size, 0) : end])
        cut = outline.cut([op for op in chosen_ops(best, named) if op not in run], made_up)
        if 0 < len(cut.ops) < len(best.ops) and shows(cut):
            yield (best := cut)
