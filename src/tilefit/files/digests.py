"""The digest of a file's content, without reading again a file that cannot have changed."""

from __future__ import annotations

import hashlib
import os
import stat
import time
from pathlib import Path
from typing import NamedTuple

from tilefit.files.store import Store
from tilefit.runtime.os.files import has_reliable_times

_SETTLING_SECONDS = 2


class Stamp(NamedTuple):
    device: int
    inode: int
    size: int
    mtime_ns: int
    ctime_ns: int  # every write sets it, and no program can set it back

    @classmethod
    def of(cls, status: os.stat_result) -> Stamp:
        times = status.st_mtime_ns, status.st_ctime_ns
        return cls(status.st_dev, status.st_ino, status.st_size, *times)


class Snapshot(NamedTuple):
    digest: str
    stamp: Stamp


def _is_settled(stamp: Stamp) -> bool:
    """A second write within one tick of the clock would leave the stamp as it is.

    A time in whole seconds may be made up, as in an image of a file system.
    """
    return stamp.ctime_ns % 10**9 != 0 and time.time() - stamp.ctime_ns / 1e9 > _SETTLING_SECONDS


def can_be_remembered(stamp: Stamp, descriptor: int) -> bool:
    """Whether any later write to this file is sure to change its stamp."""
    return _is_settled(stamp) and has_reliable_times(descriptor)


def _flush(descriptor: int) -> bool:
    """A write through a mapping sets the file's times only if the page is clean."""
    try:
        os.fsync(descriptor)
    except OSError:
        return False
    return True


def snapshot(path: Path, store: Store | None) -> Snapshot:
    """`store` remembers the digest for a stamp, if any later write is sure to change that."""
    if not stat.S_ISREG(path.stat().st_mode):  # opening a pipe would disturb its writer
        raise OSError(f"{path} is not a regular file")
    with path.open("rb", buffering=0) as file:
        stamp = Stamp.of(os.fstat(file.fileno()))
        may_remember = can_be_remembered(stamp, file.fileno())
        if store and may_remember and (known := store.recall(stamp)):
            return Snapshot(known.decode(), stamp)
        may_remember = bool(store) and may_remember and _flush(file.fileno())
        digest = hashlib.file_digest(file, "sha256").hexdigest()
        if store and may_remember and Stamp.of(os.fstat(file.fileno())) == stamp:
            store.remember(stamp, digest.encode())
    return Snapshot(digest, stamp)
