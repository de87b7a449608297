"""Native threads, and the functions that compiled code calls to wait and to tell the time."""

from __future__ import annotations

import ctypes
import os
from collections.abc import Callable

from tilefit.system.platform import libc


def _function_address(library: ctypes.CDLL, name: str) -> int:
    return ctypes.cast(getattr(library, name), ctypes.c_void_p).value or 0


def waiting_functions() -> tuple[int, int, int]:
    """The addresses of sleep, wake and yield. CPython's bare locks need no GIL."""
    return (
        _function_address(ctypes.pythonapi, "PyThread_acquire_lock"),
        _function_address(ctypes.pythonapi, "PyThread_release_lock"),
        _function_address(libc(), "sched_yield"),
    )


def clock_function() -> int:
    """The address of a function that writes the time. Its clock 1 never jumps."""
    return _function_address(libc(), "clock_gettime")


def new_signal() -> int:
    """What a thread sleeps on until it is woken."""
    lock: int = ctypes.PYFUNCTYPE(ctypes.c_void_p)(("PyThread_allocate_lock", ctypes.pythonapi))()
    ctypes.pythonapi.PyThread_acquire_lock(ctypes.c_void_p(lock), 0)
    return lock


def start_thread(function: int, argument: int) -> bool:
    """Start a thread that never enters Python. False if the system allows no more."""
    prototype = ctypes.PYFUNCTYPE(ctypes.c_long, ctypes.c_void_p, ctypes.c_void_p)
    return bool(
        prototype(("PyThread_start_new_thread", ctypes.pythonapi))(function, argument) != -1
    )


def keep_forever(thing: object) -> None:
    """Native threads outlive the interpreter's clean-up, and so must their code and data."""
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(thing))


def after_fork(in_child: Callable[[], None]) -> None:
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(after_in_child=in_child)
