"""Maps a file so that its bytes stay as they are. This is for Linux alone.

A plain mapping would change under `cp new old`, and crash its reader while the file is short. Under
a lease, Linux makes a writer wait and tells a thread of ours, which puts a copy in its place.
"""

from __future__ import annotations

import contextlib
import ctypes
import fcntl
import mmap
import os
import queue
import resource
import signal
import struct
import threading
import weakref
from functools import cache
from io import FileIO

import numpy as np

_F_SETOWN_EX, _F_OWNER_TID, _MREMAP_TO_ADDRESS = 15, 0, 3


class _Leased(mmap.mmap):
    lease: int
    release: weakref.finalize[[int], _Leased]

    def hold(self, descriptor: int) -> None:
        """The lease has an open file of its own, which a forked child does not keep alive."""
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


os.register_at_fork(after_in_child=_after_fork)


def release_pages(view: memoryview) -> None:
    with _lock:  # a mapping that has been detached would lose its contents
        if isinstance(mapping := view.obj, _Leased) and id(mapping) in _mappings and view:
            start, base = (np.frombuffer(x, np.uint8).ctypes.data for x in (view, mapping))
            first = (start - base) // mmap.PAGESIZE * mmap.PAGESIZE
            with contextlib.suppress(OSError):
                mapping.madvise(mmap.MADV_DONTNEED, first, start - base + len(view) - first)


def map_under_lease(file: FileIO, size: int) -> mmap.mmap | None:
    """None if no lease can be had."""
    # Each holds two descriptors, and a model may have a file for every tensor.
    if len(_mappings) >= resource.getrlimit(resource.RLIMIT_NOFILE)[0] // 4:
        return None
    with contextlib.suppress(OSError, RuntimeError, ValueError), _lock:
        mapping = _Leased(file.fileno(), size, access=mmap.ACCESS_READ)
        mapping.hold(file.fileno())
        if os.fstat(file.fileno()).st_size == size:
            return mapping
    return None
