"""Keeps the recordings that were used last."""

from __future__ import annotations

import threading
from collections.abc import Callable, Hashable

from tilefit.runtime.gpu.device import Kernels, Recording


class Recordings:
    """A recording leaves the cache while it runs, so no other thread replays or releases it."""

    def __init__(self, kernels: Kernels, capacity: int) -> None:
        self._kernels, self._capacity = kernels, capacity
        self._idle: dict[Hashable, Recording] = {}
        self._lock = threading.Lock()

    def replay(self, key: Hashable, record: Callable[[Kernels], Recording]) -> float | None:
        """`key` must name memory that only the calling thread holds."""
        with self._lock:
            recording = self._idle.pop(key, None)
        if recording is None:
            recording = record(self._kernels)
        try:
            return recording.replay()
        finally:
            with self._lock:
                self._idle[key] = recording
                if len(self._idle) > self._capacity:
                    self._idle.pop(next(iter(self._idle))).release()

    def clear(self) -> None:
        while self._idle:
            self._idle.popitem()[1].release()

    def release(self) -> None:
        self.clear()
        self._kernels.release()
