"""A file's bytes in memory, which stay as they are whatever then happens to the file.

A plain mapping would change under `cp new old`, and crash its reader while the file is short. So a
large file is mapped under a lease: Linux makes a writer wait, and tells a thread of ours, which
puts a copy in the mapping's place. Small files, and those that allow no lease, are just read.
"""

from __future__ import annotations

import contextlib
import ctypes
import mmap
import os
import queue
import signal
import stat
import struct
import sys
import threading
import unicodedata
import weakref
from functools import cache
from io import BufferedReader, FileIO
from itertools import product
from pathlib import Path

import numpy as np

from tilefit.artifact.pipes import STANDARD, read_standard_input, read_stream
from tilefit.errors import Error
from tilefit.wording import reason

_LEAST_MAPPED = 8 << 20  # reading this much takes a millisecond or two
_MOST_MAPPINGS = 128  # each holds two descriptors, and a model may have a file for every tensor
_MOST_FROM_A_DEVICE = 16 << 20  # nobody types more, and /dev/zero never ends
_F_SETOWN_EX, _F_OWNER_TID, _MREMAP_TO_ADDRESS = 15, 0, 3


class _Leased(mmap.mmap):
    lease: int
    release: weakref.finalize[[int], _Leased]

    def hold(self, descriptor: int) -> None:
        """The lease has an open file of its own, which a forked child does not keep alive."""
        import fcntl

        self.lease = os.open(f"/proc/self/fd/{descriptor}", os.O_RDONLY)
        self.release = weakref.finalize(self, os.close, self.lease)
        fcntl.fcntl(self.lease, fcntl.F_SETSIG, signal.SIGURG)  # which is harmless by default
        owner = struct.pack("ii", _F_OWNER_TID, _watcher(os.getpid()))
        fcntl.fcntl(self.lease, _F_SETOWN_EX, owner)
        fcntl.fcntl(self.lease, fcntl.F_SETLEASE, fcntl.F_RDLCK)
        _mappings[id(self)] = self

    def detach(self) -> None:
        """Running kernels see no change: the copy takes the same addresses in one step."""
        libc, word = ctypes.CDLL(None), ctypes.c_ssize_t
        libc.mmap.restype = word
        size, address = word(len(self)), word(np.frombuffer(self, np.uint8).ctypes.data)
        access, kind = mmap.PROT_READ | mmap.PROT_WRITE, mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS
        copy = libc.mmap(None, size, access, kind, -1, word(0))
        if copy != -1:
            ctypes.memmove(copy, address.value, size.value)
            libc.mremap(word(copy), size, size, _MREMAP_TO_ADDRESS, address)
        del _mappings[id(self)]
        self.release()


_mappings: weakref.WeakValueDictionary[int, _Leased] = weakref.WeakValueDictionary()
_lock = threading.Lock()  # or the watcher could miss a mapping whose lease has just been taken


def _detach_the_wanted() -> None:
    import fcntl

    with _lock:
        for mapping in list(_mappings.values()):
            if fcntl.fcntl(mapping.lease, fcntl.F_GETLEASE) != fcntl.F_RDLCK:
                mapping.detach()


@cache
def _watcher(process: int) -> int:
    """The system's number for the thread that is told of writers."""
    started: queue.SimpleQueue[int] = queue.SimpleQueue()

    def watch() -> None:
        signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
        started.put(threading.get_native_id())
        while True:
            signal.sigwait([signal.SIGURG])
            _detach_the_wanted()

    threading.Thread(target=watch, name="tilefit-leases", daemon=True).start()
    return started.get()


def _after_fork() -> None:
    global _lock
    _lock = threading.Lock()
    with _lock:
        for mapping in list(_mappings.values()):
            release = mapping.release
            try:
                mapping.hold(mapping.lease)
            except (OSError, RuntimeError):
                mapping.detach()
            release()


if sys.platform == "linux":
    os.register_at_fork(after_in_child=_after_fork)


def _map(file: FileIO, size: int) -> mmap.mmap | None:
    with contextlib.suppress(OSError, RuntimeError, ValueError), _lock:
        mapping = _Leased(file.fileno(), size, access=mmap.ACCESS_READ)
        mapping.hold(file.fileno())
        if os.fstat(file.fileno()).st_size == size:
            return mapping
    return None


def _read(file: FileIO, size: int) -> memoryview:
    view, done = memoryview(mmap.mmap(-1, size, access=mmap.ACCESS_COPY)), 0
    while done < size and (count := file.readinto(view[done:])):
        done += count
    return view[:done]


def as_spelt_on_disk(path: Path) -> Path:
    """An accent has several spellings, and a name in a file need not have the one on this disk."""
    if str(path).isascii() or os.path.lexists(path):
        return path
    forms = unicodedata.normalize("NFC", str(path)), unicodedata.normalize("NFD", str(path))
    for form, encoding in product(forms, ("utf-8", "cp1252")):
        with contextlib.suppress(UnicodeError):
            spelt = form.encode(encoding, "surrogateescape")
            if os.path.lexists(spelt):
                return Path(os.fsdecode(spelt))
    return path


_kept: dict[object, memoryview] = {}


def _identity(path: Path) -> object:
    if str(path) == STANDARD:
        return sys.stdin
    status = path.stat()
    return status.st_dev, status.st_ino, status.st_mtime_ns


def _read_any(path: Path, most: int | None) -> memoryview:
    if str(path) == STANDARD:
        return read_standard_input(most)
    with FileIO(path) as file:
        status = os.fstat(file.fileno())
        if stat.S_ISCHR(status.st_mode):
            return read_stream(file, str(path), _MOST_FROM_A_DEVICE)
        if not stat.S_ISREG(status.st_mode) or not status.st_size:
            with BufferedReader(file) as buffered:
                return read_stream(buffered, str(path), most)
        is_mapped = status.st_size >= _LEAST_MAPPED and len(_mappings) < _MOST_MAPPINGS
        if is_mapped and sys.platform == "linux" and (mapping := _map(file, status.st_size)):
            return memoryview(mapping)
        return _read(file, status.st_size).toreadonly()


def read_file(path: Path, *, most: int | None = None, keep: bool = False) -> memoryview:
    """The bytes start at a page. `-` is standard input.

    For a pipe, `most` bounds what is read, and `keep` lets later calls read the same again.
    """
    try:
        found = as_spelt_on_disk(path)
        if _kept and _identity(found) in _kept:
            return _kept[_identity(found)]
        content = _read_any(found, most)
        if keep and (str(path) == STANDARD or not found.is_file()):
            _kept[_identity(found)] = content
        return content
    except (OSError, ValueError) as error:
        raise Error(f"{path}: {reason(error)}") from None


def starts_with(path: Path, start: bytes) -> bool:
    """A pipe loses nothing by this. Whoever reads the file next reports what is wrong with it."""
    with contextlib.suppress(OSError, ValueError):
        if str(path) == STANDARD or path.is_fifo():
            return read_file(path, keep=True)[: len(start)] == start
        if (found := as_spelt_on_disk(path)).is_file():
            with found.open("rb") as file:
                return file.read(len(start)) == start
    return False
