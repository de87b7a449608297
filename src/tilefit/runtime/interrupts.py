"""Lets Ctrl-C end a long native call. Python handles signals only between its own instructions."""

from __future__ import annotations

import contextlib
import ctypes
import threading
from collections.abc import Callable

LONG_CYCLES = 1 << 29  # a fifth of a second; handing a call to another thread takes 0.1 ms
_INTERRUPTED = ctypes.create_string_buffer(b"the call was interrupted")


def call_interruptibly(
    native: Callable[..., int], words: ctypes.Array[ctypes.c_int64], fault: int, owner: object
) -> int:
    """Another thread calls, while the main one waits for signals. `owner` holds the memory."""
    if threading.current_thread() is not threading.main_thread():
        return native(words)
    finished, status = threading.Event(), []

    def call(owner: object) -> None:
        status.append(native(words))
        finished.set()

    thread = threading.Thread(target=call, args=(owner,), name="tilefit-call")
    try:
        thread.start()
        finished.wait()
    except BaseException as interruption:
        if isinstance(interruption, RuntimeError) and thread.ident is None:  # no more threads
            return native(words)
        words[fault] = ctypes.addressof(_INTERRUPTED)  # no piece of work starts after a fault
        while thread.ident is not None and not finished.is_set():
            with contextlib.suppress(KeyboardInterrupt):
                finished.wait()  # pieces that have started still use the caller's arrays
        raise
    return status[0]
