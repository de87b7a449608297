"""The time limit."""

from __future__ import annotations

import os
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress

_GRACE_SECONDS = 1


class OutOfTime(BaseException):
    """Like Ctrl-C, it is no fault, and passes through the compiler as it is."""


class Deadline:
    def __init__(self, seconds: float) -> None:
        self.seconds, self._end = seconds, time.monotonic() + seconds

    @property
    def left(self) -> float:
        return self._end - time.monotonic()

    def check(self, needed: float = 0) -> None:
        """Call this before each step, with what it is expected to take."""
        if self.left <= needed:
            raise OutOfTime

    @contextmanager
    def enforced(self, conclude: Callable[[], None]) -> Iterator[None]:
        """A call into a driver cannot be stopped, so if one overruns, the process ends without it.

        `conclude` first runs on another thread. If that fails, the call is waited for.
        """

        def end() -> None:
            with suppress(Exception):
                conclude()
                sys.stdout.flush()
                os._exit(0)

        wait = min(max(self.left, 0) + _GRACE_SECONDS, threading.TIMEOUT_MAX)
        timer = threading.Timer(wait, end)
        timer.start()
        try:
            yield
        finally:
            timer.cancel()
            timer.join()
