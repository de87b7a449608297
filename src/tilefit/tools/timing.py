"""Times calls. Every tool that measures a model or a kernel does so with these."""

from __future__ import annotations

import itertools
import math
import time
from collections.abc import Callable
from typing import NamedTuple, Protocol, TypeVar

_Sample = TypeVar("_Sample")


class HasDeviceClock(Protocol):
    @property
    def device_seconds(self) -> float | None: ...


class CallTime(NamedTuple):
    wall: float
    device: float | None  # of the kernels alone. None on a CPU, and if the driver has no clock


def time_calls(call: Callable[[], object], count: int = 1) -> float:
    """The seconds of so many calls in a row, by the wall clock."""
    calls = itertools.repeat(None, count)
    start = time.perf_counter()
    for _ in calls:
        call()
    return time.perf_counter() - start


def time_on_device(module: HasDeviceClock, call: Callable[[], object]) -> CallTime:
    """The seconds of one call into the module."""
    before = module.device_seconds or 0
    wall = time_calls(call)
    after = module.device_seconds
    return CallTime(wall, None if after is None else after - before)


def sample_for(
    seconds: float, measure: Callable[[], _Sample], *, fewest: int = 1, most: float = math.inf
) -> list[_Sample]:
    """Measures again and again until the time is up, but `fewest` to `most` times."""
    samples: list[_Sample] = []
    end = time.perf_counter() + seconds
    while len(samples) < fewest or (len(samples) < most and time.perf_counter() < end):
        samples.append(measure())
    return samples
