"""What compiled code and the runtime agree on: tables of 64-bit words.

Stored modules depend on these positions. A change needs a new `VERSION`, with the old one kept.
"""

from __future__ import annotations

from enum import IntEnum
from typing import NamedTuple

from tilefit.ir.program import Entry

VERSION = 1
ENTRY_PREFIX = "tilefit_entry"
WORKER = "tilefit_worker"
MOST_THREADS = 256


class Frame(IntEnum):
    """One call. The words of `FrameLayout` follow these."""

    FAULT = 0  # the address of an error message; once it is set, no more work starts
    POOL = 1
    THREADS = 2
    WEIGHTS = 3
    ARENA = 4
    SCRATCH = 5
    SCRATCH_BYTES = 6  # for each thread
    LOG = 7  # where the next launch leaves its `Record`, or 0 for nowhere
    WORDS = 8


class Record(IntEnum):
    """One launch, in a profile's log. A time is two words: seconds and nanoseconds."""

    KERNEL = 0
    START = 1
    END = 3
    WORDS = 5


class Pool(IntEnum):
    """The thread pool. Words that different threads write have cache lines to themselves."""

    SLEEP = 0  # int sleep(signal, 1)
    WAKE = 1  # void wake(signal)
    YIELD = 2  # int yield()
    CLOCK = 3  # int clock(1, time)
    BUSY = 16
    LAUNCH = 32  # six words
    THREADS = 38
    UNFINISHED = 48
    SLOTS = 64


class Slot(IntEnum):
    """One thread of the pool. Slot 0 is the caller's."""

    PIECES = 0
    EPOCH = 1
    PARKED = 2
    SIGNAL = 3
    POOL = 4
    NUMBER = 5
    WORDS = 16


class FrameLayout(NamedTuple):
    symbols: range
    inputs: range
    outputs: range
    arguments: range  # of the current launch; here, they take no stack


def entry_name(number: int) -> str:
    return f"{ENTRY_PREFIX}{number}"


def frame_layout(entry: Entry) -> FrameLayout:
    symbols = range(Frame.WORDS, Frame.WORDS + len(entry.symbols))
    inputs = range(symbols.stop, symbols.stop + entry.input_count)
    outputs = range(inputs.stop, inputs.stop + len(entry.outputs))
    return FrameLayout(
        symbols, inputs, outputs, range(outputs.stop, outputs.stop + 1 + entry.argument_count)
    )
