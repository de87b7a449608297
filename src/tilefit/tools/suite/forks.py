"""Forked processes that cannot outlive their parent, and LLVM workers that are such forks."""

from __future__ import annotations

import ctypes
import os
import signal
import subprocess
import sys
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import cast

from tilefit.backends.llvm import worker, workers

_SET_PARENT_DEATH_SIGNAL, _SET_CHILD_SUBREAPER = 1, 36
_LIBC = ctypes.CDLL(None)


def _control(option: int, value: int) -> None:
    if sys.platform == "linux":
        _LIBC.prctl(option, ctypes.c_ulong(value), 0, 0, 0)


def adopt_orphans() -> None:
    """A container's first process may never wait for them."""
    _control(_SET_CHILD_SUBREAPER, 1)


def fork(work: Callable[[], None]) -> int:
    parent = os.getpid()
    if child := os.fork():
        return child
    status = 1
    try:
        _control(_SET_PARENT_DEATH_SIGNAL, signal.SIGKILL)
        if os.getppid() == parent:
            work()
            status = 0
    except BaseException:
        traceback.print_exc()
        sys.stderr.flush()
    finally:
        os._exit(status)


class _ForkedLlvm:
    """As much of a `Popen` as the pool uses."""

    def __init__(self) -> None:
        (requests, ask), (hear, answers), (listen, complaints) = os.pipe(), os.pipe(), os.pipe()
        theirs = requests, answers, complaints

        def serve() -> None:
            for number, descriptor in enumerate(theirs):
                os.dup2(descriptor, number)
            os.closerange(3, max(*theirs, ask, hear, listen) + 1)
            sys.stdin, sys.stdout = os.fdopen(0), os.fdopen(1, "w")
            sys.argv[1:] = sys.path
            worker.main()

        self.pid = fork(serve)
        self.returncode: int | None = None
        for descriptor in theirs:
            os.close(descriptor)
        self.stdin, self.stdout = os.fdopen(ask, "wb"), os.fdopen(hear, "rb")
        self.stderr = os.fdopen(listen, "rb")

    def poll(self) -> int | None:
        return self.returncode

    def kill(self) -> None:
        if self.returncode is None:
            os.kill(self.pid, signal.SIGKILL)

    def wait(self) -> None:
        with suppress(ChildProcessError):
            self.returncode = os.waitstatus_to_exitcode(os.waitpid(self.pid, 0)[1])

    def communicate(self) -> tuple[bytes, bytes]:
        complaints = self.stderr.read()
        self.wait()
        return b"", complaints


@contextmanager
def forked_llvm_workers() -> Iterator[None]:
    """They have LLVM loaded, and stay in our process group. Once ended, their time counts."""
    pool = workers.start(lambda: cast("subprocess.Popen[bytes]", _ForkedLlvm()))
    try:
        yield
    finally:
        pool.stop()
