"""Tells a change of speed from noise."""

from __future__ import annotations

import statistics
from collections.abc import Sequence

from tilefit.tools.suite.records import CompileTime, Latency

_LATENCY_FACTOR, _LATENCY_SECONDS = 1.3, 5e-6
_COMPILE_FACTOR, _COMPILE_SECONDS = 1.5, 0.25
_TOTAL_COMPILE_FACTOR, _FEWEST_IN_A_TOTAL = 1.3, 20
FEWEST_ROUNDS = 3
QUIET_FACTOR = 1.2


def _beyond(old: float, new: float, machine: float, factor: float, seconds: float) -> bool:
    """It must be slower by the clock, and also after allowing for a slower machine."""
    new /= max(machine, 1)
    return new > old * factor and new > old + seconds


def _quiet(latency: Latency) -> tuple[list[float], float]:
    """The rounds in which the machine was at its best, and the yardstick's time in them."""
    pairs = list(zip(latency.rounds, latency.yardstick, strict=True))
    calm = [pair for pair in pairs if pair[1] < QUIET_FACTOR * min(latency.yardstick)]
    return [seconds for seconds, _ in calm], statistics.median(stick for _, stick in calm)


def is_slower(old: Latency, new: Latency) -> bool:
    """Whether even the best new round is well behind a usual old one."""
    if min(len(old.rounds), len(new.rounds)) < FEWEST_ROUNDS:
        return False
    (rounds, before), (_, after) = _quiet(old), _quiet(new)
    usual, best = statistics.median(rounds), min(new.rounds)
    return _beyond(usual, best, after / before, _LATENCY_FACTOR, _LATENCY_SECONDS)


def compiles_slower(old: CompileTime, new: CompileTime) -> bool:
    machine = new.yardstick / old.yardstick
    return _beyond(old.cpu_seconds, new.cpu_seconds, machine, _COMPILE_FACTOR, _COMPILE_SECONDS)


def all_compile_slower(pairs: Sequence[tuple[CompileTime, CompileTime]]) -> float | None:
    """By what factor, if any. Many small cases together show what none does alone."""
    if len(pairs) < _FEWEST_IN_A_TOTAL:
        return None
    factor = statistics.median(new.cpu_seconds / old.cpu_seconds for old, new in pairs)
    machine = statistics.median(new.yardstick / old.yardstick for old, new in pairs)
    total = sum(old.cpu_seconds for old, _ in pairs)
    is_beyond = _beyond(total, total * factor, machine, _TOTAL_COMPILE_FACTOR, _COMPILE_SECONDS)
    return factor if is_beyond else None
