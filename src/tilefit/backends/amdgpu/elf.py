"""Keeps a `fork` from falling amid a use of pyelftools.

Before Python 3.12 its cached properties take locks, which a child would find held for ever.
"""

from __future__ import annotations

import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager

_lock = threading.RLock()
os.register_at_fork(
    before=_lock.acquire, after_in_parent=_lock.release, after_in_child=_lock.release
)


@contextmanager
def reading_elf() -> Iterator[None]:
    with _lock:
        yield
