"""What the compiler and the tuner ask of a target's planner."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any, Protocol

from tilefit.schedule.nest import Nest
from tilefit.schedule.plan import Candidate
from tilefit.targets import Target
from tilefit.targets.cpu import CpuTarget


class Planner(Protocol):
    """Each candidate comes with the budgets that it is over."""

    @property
    def chip(self) -> Target:
        """The target before the user's limits."""

    def specialize(self, nest: Nest) -> list[Nest]:
        """Guarded versions of the nest, for ranges of a dynamic extent. Or just the nest."""

    def ranked(self, nest: Nest) -> Iterator[Candidate[Any]]:
        """Best first, fitting or not. The last is a plain one, which needs next to nothing.

        Only the binary can tell stack and registers, so the caller goes on if those are over.
        """

    def beyond_limits(self, nest: Nest) -> Iterator[Candidate[Any]]:
        """The chip's better plans, if the user's limits keep them out of `ranked`."""

    def search_space(self, nest: Nest) -> Iterator[Candidate[Any]]:
        """Every plan that a tuning file may name, fitting or not."""

    def tuning_candidates(self, nest: Nest) -> Iterator[Candidate[Any]]:
        """The plans that are worth measuring."""


def planner_for(target: Target, chip: Target | None = None, l2_bytes: int | None = None) -> Planner:
    """`l2_bytes` is the cache of another CPU, whose plans join the search space.

    Only the schedules that are needed are imported.
    """
    if isinstance(target, CpuTarget):
        from tilefit.schedule.cpu.planner import CpuPlanner

        return CpuPlanner(target, l2_bytes)
    from tilefit.schedule.gpu.planner import GpuPlanner

    assert not isinstance(chip, CpuTarget)
    return GpuPlanner(target, chip or target)
