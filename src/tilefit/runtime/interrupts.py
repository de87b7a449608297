"""Lets Ctrl-C end a long native call. Python handles signals only between its own instructions."""

from __future__ import annotations

import contextlib
import ctypes
import threading
from collections.abc import Callable

from tilefit.runtime.abi import Frame

LONG_WORK = 10**10  # operations and bytes; they take a tenth of a second or more
_INTERRUPTED = ctypes.create_string_buffer(b"the call was interrupted")


def call_interruptibly(
    native: Callable[..., None], frame: ctypes.Array[ctypes.c_uint64], owner: object
) -> None:
    """Another thread calls, while the main one waits for signals. `owner` holds the code."""
    if threading.current_thread() is not threading.main_thread():
        return native(frame)
    finished = threading.Event()

    def call(owner: object) -> None:
        native(frame)
        finished.set()

    thread = threading.Thread(target=call, args=(owner,), name="tilefit-call")
    try:
        thread.start()
        finished.wait()
    except BaseException as interruption:
        if isinstance(interruption, RuntimeError) and thread.ident is None:  # no more threads
            return native(frame)
        frame[Frame.FAULT] = ctypes.addressof(_INTERRUPTED)  # no piece of work starts after a fault
        while thread.ident is not None and not finished.is_set():
            with contextlib.suppress(KeyboardInterrupt):
                finished.wait()  # pieces that have started still use the caller's arrays
        raise
