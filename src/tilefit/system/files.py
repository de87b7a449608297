"""Mapped files, files that have no name yet, and the times of files."""

from __future__ import annotations

import contextlib
import ctypes
import mmap
import os
import sys
from io import FileIO
from pathlib import Path

# Those that take their times from this machine's clock, and set them for writes through a mapping
# too, which tmpfs does not: ext4, XFS, Btrfs, ZFS, F2FS, bcachefs and overlayfs.
_RELIABLE_FILE_SYSTEMS = (
    0xEF53,
    0x58465342,
    0x9123683E,
    0x2FC12FC1,
    0xF2F52010,
    0xCA451A4E,
    0x794C7630,
)


def map_file(file: FileIO, size: int) -> mmap.mmap | None:
    """A mapping that no later write to the file changes, or None if the system has none."""
    if sys.platform != "linux":
        return None
    from tilefit.system.leases import map_under_lease

    return map_under_lease(file, size)


def release_pages(view: memoryview) -> None:
    """Lets the system drop this part of a mapped file from memory. It stays readable."""
    if release := getattr(view.obj, "release_pages", None):
        release(view)


def descriptor_path(descriptor: int) -> Path:
    return Path(f"/dev/fd/{descriptor}")


def open_nameless(folder: Path) -> int | None:
    """A new file that vanishes with its process, so that even a kill leaves nothing behind."""
    with contextlib.suppress(OSError, AttributeError):
        if os.path.isdir("/proc/self/fd"):
            return os.open(folder, os.O_TMPFILE | os.O_WRONLY, 0o666)
    return None


def link_nameless(descriptor: int, path: Path) -> None:
    # Without a `dir_fd`, Python would not follow the link in /proc.
    os.link(f"/proc/self/fd/{descriptor}", path, src_dir_fd=descriptor)


def copy_permissions(source: Path, descriptor: int) -> None:
    """Does nothing if there is no such source."""
    with contextlib.suppress(OSError, AttributeError):
        os.fchmod(descriptor, source.stat().st_mode & 0o777)


def has_reliable_times(descriptor: int) -> bool:
    """Whether every write to the file sets its change time, to within a tick of our clock."""
    if sys.platform != "linux":
        return False
    statfs = (ctypes.c_ulong * 32)()  # it starts with the file system's type
    return not ctypes.CDLL(None).fstatfs(descriptor, statfs) and statfs[0] in _RELIABLE_FILE_SYSTEMS
