"""A CPU module's code and weights in memory, which all its calls share."""

from __future__ import annotations

import ctypes
from collections.abc import Callable
from typing import TYPE_CHECKING

import numpy as np

from tilefit.artifact import abi
from tilefit.artifact.abi import Frame
from tilefit.artifact.contents import Contents
from tilefit.files.reading import release_pages
from tilefit.ir.dtypes import Array
from tilefit.runtime import system
from tilefit.runtime.blocks import Blocks
from tilefit.runtime.pool import thread_pool
from tilefit.runtime.system import address_of

if TYPE_CHECKING:
    from tilefit.runtime.profile import Profile

_NATIVE = ctypes.CFUNCTYPE(ctypes.c_int)  # releases the GIL, and passes an array as its address


class Machine:
    def __init__(self, contents: Contents, threads: int) -> None:
        header = self.header = contents.header
        self.threads, self.pool = threads, thread_pool(header.abi)
        self.code = system.Executable(contents.image)
        if header.packings:
            self.weights = system.allocate(header.packed_bytes + len(contents.weights))
            start = header.packed_bytes
            for piece in contents.weights_in_pieces():
                self.weights[start : start + len(piece)] = np.frombuffer(piece, np.uint8)
                start += len(piece)
                release_pages(piece)
        else:
            self.weights = np.frombuffer(contents.whole_weights(), np.uint8)
        self.blocks = Blocks(max((len(x.output_names) for x in header.functions), default=0) + 1)
        self.profile: Profile | None = None
        frames = (abi.frame_layout(entry).arguments.stop for entry in header.entries)
        self.frame_words = max(frames, default=int(Frame.WORDS))

    def entry_point(self, name: str) -> Callable[..., int]:
        return _NATIVE(self.code.address + self.header.symbols[name])

    def start_threads(self) -> None:
        self.pool.grow(self.threads, self.code, self.header.symbols[abi.WORKER])

    def fill_frame(self, words: ctypes.Array[ctypes.c_int64], frame: int) -> Array:
        """Gives the threads' scratch, which must last as long as the frame."""
        scratch = system.allocate(self.threads * self.header.scratch_bytes)
        words[frame + Frame.POOL] = self.pool.address
        words[frame + Frame.THREADS] = self.threads
        words[frame + Frame.WEIGHTS] = address_of(self.weights)
        words[frame + Frame.SCRATCH] = address_of(scratch)
        words[frame + Frame.SCRATCH_BYTES] = self.header.scratch_bytes
        return scratch
