"""The systems that tilefit runs on, and their C library."""

from __future__ import annotations

import ctypes
import sys
from functools import cache

from tilefit.errors import Error


def check_supported() -> None:
    if sys.platform != "linux":
        names = {"win32": "Windows; use WSL 2", "darwin": "macOS; use a container"}
        system = names.get(sys.platform, sys.platform)
        raise Error(f"tilefit needs a Linux system, and this is {system}")
    if sys.maxsize < 2**32 or sys.implementation.name != "cpython":
        raise Error("tilefit needs a 64-bit CPython")


@cache
def libc() -> ctypes.CDLL:
    check_supported()
    return ctypes.CDLL(None, use_errno=True)
