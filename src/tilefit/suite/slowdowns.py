"""Tells a change of speed from noise."""

from __future__ import annotations

import statistics
from collections.abc import Sequence

from tilefit.suite.records import CompileTime, Latency

_LATENCY_FACTOR, _LATENCY_SECONDS = 1.3, 5e-6
_COMPILE_FACTOR, _COMPILE_SECONDS = 1.5, 0.25
_TOTAL_COMPILE_FACTOR, _FEWEST_IN_A_TOTAL = 1.3, 20
FEWEST_ROUNDS = 3


def _beyond(old: float, new: float, machine: float, factor: float, seconds: float) -> bool:
    """It must be slower by the clock, and also after allowing for a slower machine."""
    new /= max(machine, 1)
    return new > old * factor and new > old + seconds


def is_slower(old: Latency, new: Latency) -> bool:
    """Noise only adds time, so the best of several rounds is the steadiest figure."""
    if min(len(old.rounds), len(new.rounds)) < FEWEST_ROUNDS:
        return False
    machine = min(new.yardstick) / min(old.yardstick)
    return _beyond(min(old.rounds), min(new.rounds), machine, _LATENCY_FACTOR, _LATENCY_SECONDS)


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
