"""Takes a kernel through its plans until one fits, and remembers why it ended there."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from itertools import chain, islice
from typing import Any, Generic

from tilefit.artifact.notes import Choice, Option, Over, Reason
from tilefit.schedule.nest import Nest
from tilefit.schedule.plan import AnyPlan, Candidate, Excess, distinct
from tilefit.schedule.planner import Planner
from tilefit.targets import Target
from tilefit.targets.cpu import CpuTarget

_RUNNERS_UP = 2


class Chooser(Generic[AnyPlan]):
    """A `tuned` plan goes before all that the planner ranks."""

    def __init__(self, planner: Planner, nest: Nest, tuned: Candidate[AnyPlan] | None) -> None:
        self._planner, self.nest, self._tuned = planner, nest, tuned
        self._ranked: Iterator[Candidate[AnyPlan]] = planner.ranked(nest)
        self._too_large: list[Candidate[AnyPlan]] = []
        self._passed_over = 0
        self.dropped: list[Candidate[AnyPlan]] = []
        self.current = tuned or next(self._fitting())

    @property
    def is_tuned(self) -> bool:
        return self._tuned is not None and self._tuned.plan.key == self.current.plan.key

    def _fitting(self) -> Iterator[Candidate[AnyPlan]]:
        for candidate in self._ranked:
            if candidate.excess:
                self._too_large.append(candidate)
            else:
                yield candidate

    def drop(
        self, excess: tuple[Excess, ...], promises: Callable[[AnyPlan], bool] = lambda plan: True
    ) -> bool:
        """Moves on to the next plan that `promises` to do better, or else the last. If any."""
        following, seen = None, 0
        for seen, following in enumerate(self._fitting()):  # noqa: B007
            if self.current is self._tuned or promises(following.plan):
                break
        if following is None:
            return False
        self.dropped.append(replace(self.current, excess=excess))
        self.current, self._passed_over = following, self._passed_over + seen
        return True

    def choice(self) -> Choice:
        """Call this once."""
        chosen, chip = self.current, self._planner.chip
        beyond_limits = self._planner.beyond_limits(self.nest)
        # What a tuned plan displaced is the planner's own choice, with what was better than that.
        own = [next(self._fitting())] if chosen is self._tuned else []
        rest = chain([chosen], own, (each for each in self._ranked if not each.excess))
        others = list(islice(distinct(rest), 1, 1 + _RUNNERS_UP))
        return {
            "reason": self._reason(others),
            "chosen": _option(chosen, chip),
            "runners_up": [_option(each, chip) for each in others],
            "too_large": [
                _option(each, chip) for each in _pareto_front([*beyond_limits, *self._too_large])
            ],
            "dropped": [_option(each, chip) for each in distinct(self.dropped)],
            "passed_over": self._passed_over,
        }

    def _reason(self, runners_up: Sequence[Candidate[AnyPlan]]) -> Reason:
        if self.is_tuned:
            return "tuned"
        if not runners_up:
            return "only"
        if runners_up[0].tier == self.current.tier and self.current.cycles is not None:
            return "cycles"
        return "tier"


def _pareto_front(ranked: Sequence[Candidate[Any]]) -> list[Candidate[Any]]:
    """The plans that some larger limits would choose: no better one needs as little."""
    kept: list[Candidate[Any]] = []
    for candidate in ranked:
        needs = {excess.budget: excess.need for excess in candidate.excess}
        if not any(all(x.need <= needs.get(x.budget, 0) for x in each.excess) for each in kept):
            kept.append(candidate)
    return kept


def _option(candidate: Candidate[Any], chip: Target) -> Option:
    return {
        "plan": candidate.plan.label,
        "tier": candidate.tier,
        "cycles": None if candidate.cycles is None else round(candidate.cycles),
        "over": [_over(excess, chip) for excess in candidate.excess],
    }


def _over(excess: Excess, chip: Target) -> Over:
    budget, need, limit = excess
    own, flag = None, f"{budget}={need}"
    if budget != "stack":
        # What no flag moves is the chip's own limit.
        own = limit if isinstance(chip, CpuTarget) else chip.limits.get(budget, limit)
    beyond = own if own is not None and need > own else None
    may_be_more = not isinstance(chip, CpuTarget) and chip.may_have_more(budget)
    admits = flag if beyond is None or may_be_more else None
    return {"budget": budget, "need": need, "limit": limit, "chip": beyond, "flag": admits}
