"""What a planner says of each plan: how it ranks, and which budgets it is over."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import chain, zip_longest
from typing import Any, Generic, NamedTuple, TypeVar

from tilefit.schedule.plan import Plan

AnyPlan = TypeVar("AnyPlan", bound=Plan[Any], covariant=True)
PLAIN = "plain"  # the last tier


class Excess(NamedTuple):
    budget: str
    need: int
    limit: int


def over(budget: str, need: int | None, limit: int) -> tuple[Excess, ...]:
    return (Excess(budget, need, limit),) if need and need > limit else ()


@dataclass(frozen=True)
class Candidate(Generic[AnyPlan]):
    """Any plan of one tier comes before those of the next. Within a tier, cycles decide."""

    plan: AnyPlan
    tier: str
    cycles: float | None = None
    excess: tuple[Excess, ...] = ()  # it fits if there is none


def in_turn(*streams: Iterable[Candidate[AnyPlan]]) -> Iterator[Candidate[AnyPlan]]:
    """One of each, round and round, so that a search that ends early has seen every kind."""
    return filter(None, chain.from_iterable(zip_longest(*streams)))


def distinct(candidates: Iterable[Candidate[AnyPlan]]) -> Iterator[Candidate[AnyPlan]]:
    """A key means the first plan that has it."""
    keys = set()
    for each in candidates:
        if (key := each.plan.key) not in keys:
            keys.add(key)
            yield each
