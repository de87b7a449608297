"""What the runtime needs of the operating system: memory, executable code and native threads."""

from __future__ import annotations

import contextlib
import ctypes
import mmap
import sys
from functools import cache

import numpy as np

from tilefit.errors import Error
from tilefit.ir.dtypes import Array
from tilefit.runtime.resources import memory_allowance

_HUGE_PAGE = 2 << 20
_SURELY_THERE = 64 << 20


def check_supported() -> None:
    if sys.platform != "linux":
        names = {"win32": "Windows; use WSL 2", "darwin": "macOS; use a container"}
        system = names.get(sys.platform, sys.platform)
        raise Error(f"tilefit needs a Linux system, and this is {system}")
    if sys.maxsize < 2**32 or sys.implementation.name != "cpython":
        raise Error("tilefit needs a 64-bit CPython")


@cache
def _libc() -> ctypes.CDLL:
    check_supported()
    return ctypes.CDLL(None, use_errno=True)


_word_at = ctypes.c_size_t.from_address
_OBJECT_HEADER = object.__basicsize__


def address_of(array: Array) -> int:
    """In NumPy's ABI it follows the object's header. Asking the array takes ten times as long."""
    return _word_at(id(array) + _OBJECT_HEADER).value


def check_memory(size: int) -> None:
    if size > _SURELY_THERE and size > (allowed := memory_allowance() or size):
        raise Error(f"there is not enough memory for {size:,} bytes; the limit is {allowed:,}")


def allocate(size: int) -> Array:
    """Zeroed, page-aligned bytes, which go back to the system with the array."""
    check_memory(size)
    is_large = size >= _HUGE_PAGE
    length = max(size, 1) + (2 * _HUGE_PAGE if is_large else 0)
    try:
        memory = mmap.mmap(-1, length, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
    except (OSError, OverflowError):
        raise Error(f"there is not enough memory for {size:,} bytes") from None
    data = np.frombuffer(memory, np.uint8)
    if not is_large:
        return data[:size]
    with contextlib.suppress(OSError, AttributeError):
        memory.madvise(mmap.MADV_HUGEPAGE)
    return data[-address_of(data) % _HUGE_PAGE :][:size]


class Executable:
    """Machine code in memory. It can run for as long as this object lives."""

    def __init__(self, image: bytes) -> None:
        self._memory = allocate(len(image))
        self._memory[:] = np.frombuffer(image, np.uint8)
        self.address = address_of(self._memory)
        # Making pages executable also brings the instruction cache up to date.
        extent = ctypes.c_void_p(self.address), ctypes.c_size_t(len(image))
        if _libc().mprotect(*extent, mmap.PROT_READ | mmap.PROT_EXEC):
            raise Error(f"the system forbids executable memory (errno {ctypes.get_errno()})")


def _function_address(library: ctypes.CDLL, name: str) -> int:
    return ctypes.cast(getattr(library, name), ctypes.c_void_p).value or 0


def waiting_functions() -> tuple[int, int, int]:
    """The addresses of sleep, wake and yield. CPython's bare locks need no GIL."""
    return (
        _function_address(ctypes.pythonapi, "PyThread_acquire_lock"),
        _function_address(ctypes.pythonapi, "PyThread_release_lock"),
        _function_address(_libc(), "sched_yield"),
    )


def clock_function() -> int:
    """The address of a function that writes the time. Its clock 1 never jumps."""
    return _function_address(_libc(), "clock_gettime")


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
