"""Ties what a driver has handed out to Python objects, and to the process that asked for it."""

from __future__ import annotations

import os
import weakref
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from tilefit.errors import Error

if TYPE_CHECKING:
    from tilefit.runtime.gpu.device import Device

_first_used_in: weakref.WeakKeyDictionary[Device, int] = weakref.WeakKeyDictionary()


def check_process(device: Device) -> None:
    """A driver's threads do not survive a fork, so a child that called it would hang."""
    if _first_used_in.setdefault(device, os.getpid()) != os.getpid():
        remedy = "start processes with multiprocessing's 'spawn' method"
        raise Error(f"{device.name} was opened before this process was forked; {remedy}")


def when_dropped(owner: object, release: Callable[..., None], *arguments: Any) -> None:
    """At exit the system takes everything back, and other threads may still be using it."""
    process = os.getpid()

    def finish() -> None:
        if os.getpid() == process:
            release(*arguments)

    weakref.finalize(owner, finish).atexit = False
