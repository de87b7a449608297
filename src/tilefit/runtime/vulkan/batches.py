"""Cuts launches into submissions of bounded work. Drivers reset a device whose submission takes
long, amdgpu after 2 s, and Ctrl-C is seen only between submissions.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from tilefit.ir.rounding import ceil_div
from tilefit.runtime.gpu.device import Run

_MOST_LAUNCHES = 4096  # each takes some microseconds, however little it does
_GUESS_PER_BYTE = 256  # for a launch that does not tell its work


class Budget(NamedTuple):
    work: int  # of one submission
    groups: int  # it takes about so many to keep the device busy


# By type of device: a few tenths of a second on the slowest, and enough to fill the fastest.
BUDGETS = {"DISCRETE_GPU": Budget(1 << 37, 256), "CPU": Budget(1 << 30, 4)}
OTHER_BUDGET = Budget(1 << 34, 32)


class Part(NamedTuple):
    """Some of a launch's workgroups: a grid that starts at this layer along z.

    A kernel numbers its workgroup from the grid's first two extents, which all its parts share.
    """

    launch: int
    grid: tuple[int, int, int]
    layer: int = 0


def fold_grid(groups: int, most: Sequence[int]) -> tuple[int, int, int]:
    """A grid within these extents that has at least so many groups, and few more."""
    z = ceil_div(groups, most[0] * most[1])
    y = ceil_div(groups, most[0] * z)
    return ceil_div(groups, y * z), y, z


def _parts(
    number: int, run: Run, budget: Budget, most: Sequence[int]
) -> Iterator[tuple[Part, int]]:
    """Each with its cost. Fewer groups than fill the device take as long as that many."""
    work = run.work or _GUESS_PER_BYTE * sum(span.size for span in run.buffers)
    each = max(ceil_div(work, run.groups), 1)
    fitting = max(budget.work // each, budget.groups, ceil_div(run.groups, most[2]))
    if run.groups <= fitting:
        yield Part(number, fold_grid(run.groups, most)), each * max(run.groups, budget.groups)
        return
    even = ceil_div(run.groups, ceil_div(run.groups, fitting))
    x, y, _ = fold_grid(min(even, most[0] * most[1]), most)
    for layer in range(ceil_div(run.groups, x * y)):
        yield Part(number, (x, y, 1), layer), each * max(x * y, budget.groups)


def batches(runs: Sequence[Run], budget: Budget, most: Sequence[int]) -> list[list[Part]]:
    """The parts of each submission, in order. `most` is the device's largest grid."""
    result: list[list[Part]] = []
    room = 0
    for number, run in enumerate(runs):
        for part, cost in _parts(number, run, budget, most):
            if cost > room or len(result[-1]) == _MOST_LAUNCHES:
                result.append([])
                room = budget.work
            result[-1].append(part)
            room -= cost
    return result
