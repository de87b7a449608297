"""Times calls so that two runs can be compared, even on a busy machine.

Time that the system gave to other processes is left out. What remains still swings with the clock
rate and the neighbours on a core, so a fixed piece of work, the yardstick, is timed alongside.
"""

from __future__ import annotations

import math
import resource
import statistics
import time
from collections.abc import Callable

import numpy as np

from tilefit.tools.suite.records import Latency

_MOST_ROUNDS, _FEWEST_ROUNDS = 5, 3
_ROUND_SECONDS, _ALL_SECONDS = 0.004, 1.0
_SAMPLE_SECONDS = 1e-4  # shorter calls are timed in batches
_FEWEST_SAMPLES, _MOST_SAMPLES = 2, 12
_LONGEST_ROUND_SECONDS = 0.05

_SQUARE = np.ones((48, 48), np.float32)  # too small for a library to start threads


def rounded(number: float) -> float:
    return float(f"{number:.4g}")


def _sleeps() -> int:
    return resource.getrusage(getattr(resource, "RUSAGE_THREAD", resource.RUSAGE_SELF)).ru_nvcsw


def _time(work: Callable[[], object], count: int = 1) -> float:
    """A thread that never slept was either running or pushed aside, so its CPU time is the time."""
    sleeps, cpu, start = _sleeps(), time.thread_time(), time.perf_counter()
    for _ in range(count):
        work()
    wall, cpu = time.perf_counter() - start, time.thread_time() - cpu
    # Some systems count CPU time in ticks, and so see none of a short call.
    return (min(wall, cpu) if cpu and sleeps == _sleeps() else wall) / count


def _fixed_work() -> None:
    """The interpreter and the vector units, about equally. None of it is tilefit's code."""
    for _ in range(8):
        _SQUARE @ _SQUARE
        sum(n * n for n in range(60))


def yardstick(samples: int = 3) -> float:
    return min(_time(_fixed_work) for _ in range(samples))


def cpu_seconds() -> float:
    """Of this process, and of the children that it has waited for."""
    children = resource.getrusage(resource.RUSAGE_CHILDREN)
    return time.process_time() + children.ru_utime + children.ru_stime


def measure(prepare: Callable[[], Callable[[], object]], seconds_left: float) -> Latency:
    """`prepare` gives a call on fresh memory, since where the pages fall changes the time too."""
    rounds: list[float] = []
    sticks: list[float] = []
    samples: list[float] = []
    calls, start = 0, time.perf_counter()
    while len(rounds) < _MOST_ROUNDS:
        call = prepare()
        call()
        once = _time(call)
        batch = math.ceil(_SAMPLE_SECONDS / once)
        seconds = min(max(_ROUND_SECONDS, _MOST_SAMPLES * once), _LONGEST_ROUND_SECONDS)
        own, beside, end = [once] * (batch == 1), [yardstick()], time.perf_counter() + seconds
        while len(own) < _FEWEST_SAMPLES or time.perf_counter() < end:
            own.append(_time(call, batch))
            beside.append(yardstick(2))
        rounds.append(rounded(min(own)))
        sticks.append(rounded(min(beside)))
        samples += own
        calls += batch * len(own)
        spent = time.perf_counter() - start
        is_enough = len(rounds) >= _FEWEST_ROUNDS and spent > _ALL_SECONDS
        if is_enough or spent + 2 * spent / len(rounds) > seconds_left:
            break
    return Latency(rounded(statistics.median(samples)), calls, rounds, sticks)
