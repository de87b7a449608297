"""The systems that tilefit runs on, and their C library."""

from __future__ import annotations

import ctypes
import re
import sys
from functools import cache
from pathlib import Path

from tilefit.errors import Error
from tilefit.system.limits import read_setting


def check_supported() -> None:
    if sys.platform != "linux":
        names = {"win32": "Windows; use WSL 2", "darwin": "macOS; use a container"}
        system = names.get(sys.platform, sys.platform)
        raise Error(f"tilefit needs a Linux system, and this is {system}")
    if sys.maxsize < 2**32 or sys.implementation.name != "cpython":
        raise Error("tilefit needs a 64-bit CPython")


def loaded_libraries() -> set[str]:
    """The paths of the shared libraries in this process, as far as the system tells them."""
    return set(re.findall(r"/.*\.so\S*", read_setting(Path("/proc/self/maps"))))


@cache
def libc() -> ctypes.CDLL:
    check_supported()
    return ctypes.CDLL(None, use_errno=True)
