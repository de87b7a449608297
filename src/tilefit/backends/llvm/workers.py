"""A pool of processes that run LLVM.

LLVM ends its process on a fatal error and llvmlite holds a global lock, so it runs elsewhere.
"""

from __future__ import annotations

import atexit
import contextlib
import os
import queue
import struct
import subprocess
import sys
import threading
from collections import defaultdict
from collections.abc import Callable
from concurrent.futures import Future
from pathlib import Path
from typing import Literal

from tilefit.errors import InternalError
from tilefit.runtime.os.limits import cpu_allowance

_MOST_WORKERS = 8
_LENGTH = struct.Struct("<Q")


def _new_interpreter() -> subprocess.Popen[bytes]:
    # A script, not multiprocessing, which would import the user's __main__ again.
    script = Path(__file__).with_name("worker.py")
    command = [sys.executable, "-I", "-S", str(script), *sys.path]
    pipe = subprocess.PIPE
    return subprocess.Popen(command, stdin=pipe, stdout=pipe, stderr=pipe, process_group=0)


class _Workers:
    """A thread for each process takes requests from one queue, and waits for each answer."""

    def __init__(self, new_process: Callable[[], subprocess.Popen[bytes]]) -> None:
        self._new_process = new_process
        self.requests: queue.SimpleQueue[tuple[bytes, Future[bytes]]] = queue.SimpleQueue()
        self.processes: list[subprocess.Popen[bytes]] = []
        for _ in range(min(cpu_allowance(), _MOST_WORKERS)):
            threading.Thread(target=self._serve, args=(self._spawn(),), daemon=True).start()

    def _spawn(self) -> subprocess.Popen[bytes]:
        process = self._new_process()
        self.processes.append(process)
        return process

    def _serve(self, process: subprocess.Popen[bytes]) -> None:
        while True:
            request, future = self.requests.get()
            if not future.set_running_or_notify_cancel():
                continue
            try:
                if process.poll() is not None:
                    process = self._spawn()
                future.set_result(_exchange(process, request))
            except Exception as error:
                future.set_exception(error)

    def stop(self) -> None:
        for process in self.processes:
            process.kill()
            process.wait()


def _exchange(process: subprocess.Popen[bytes], request: bytes) -> bytes:
    assert process.stdin and process.stdout
    with contextlib.suppress(BrokenPipeError):
        process.stdin.write(_LENGTH.pack(len(request)) + request)
        process.stdin.flush()
    header = process.stdout.read(_LENGTH.size)
    if len(header) == _LENGTH.size:
        return process.stdout.read(*_LENGTH.unpack(header))
    last_words = process.communicate()[1].decode(errors="replace").strip().splitlines()
    raise InternalError(
        f"LLVM stopped with status {process.returncode}: {' '.join(last_words[-4:])}"
    )


# A forked child has none of its parent's threads, one of which may have held the lock.
_locks: defaultdict[int, threading.Lock] = defaultdict(threading.Lock)
_by_process: dict[int, _Workers] = {}


def start(new_process: Callable[[], subprocess.Popen[bytes]] = _new_interpreter) -> _Workers:
    """Start the workers if need be. They take a while to load LLVM, so call this early."""
    with _locks[os.getpid()]:
        if os.getpid() not in _by_process:
            _by_process[os.getpid()] = _Workers(new_process)
        return _by_process[os.getpid()]


def assemble(
    triple: str,
    cpu: str,
    module: str,
    features: str = "",
    form: Literal["object", "assembly"] = "object",
) -> Future[bytes]:
    """The code for an LLVM module."""
    future: Future[bytes] = Future()
    start().requests.put((f"{triple}\n{cpu}\n{features}\n{form}\n{module}".encode(), future))
    return future


@atexit.register
def _stop() -> None:
    if workers := _by_process.get(os.getpid()):
        workers.stop()
