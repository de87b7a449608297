"""The CPU device: a module's code in memory, and one native call for each graph."""

from __future__ import annotations

import ctypes
from collections.abc import Mapping, Sequence
from functools import lru_cache, partial
from typing import Any

import numpy as np

from tilefit.artifact.contents import Contents, Header
from tilefit.errors import Error
from tilefit.ir.control import Block
from tilefit.ir.dtypes import Array
from tilefit.ir.index import Symbol
from tilefit.ir.program import Port
from tilefit.runtime import abi, host, system
from tilefit.runtime.abi import Frame
from tilefit.runtime.arguments import as_array
from tilefit.runtime.control import run_function
from tilefit.runtime.pool import POOL
from tilefit.runtime.profile import Profile
from tilefit.runtime.sizes import new_result, resolve_sizes

_PROGRAM = ctypes.CFUNCTYPE(None, ctypes.c_void_p)  # releases the GIL


def _check_runs_here(header: Header) -> None:
    remedy = "compile the model again with --target cpu"
    if header.architecture != host.architecture():
        raise Error(
            f"the module is for {header.target}, and this CPU is {host.architecture()}; {remedy}"
        )
    if missing := [name for name in header.features if name not in host.features()]:
        raise Error(
            f"the module is for {header.target}, and this CPU lacks {', '.join(missing)}; {remedy}"
        )


class _Workspace:
    """The memory of one call at a time: its frame, each thread's scratch, and the arena."""

    def __init__(self, module: CpuModule, arena_bytes: int) -> None:
        scratch_bytes, entries = module.header.scratch_bytes, module.header.entries
        self.arena_bytes = arena_bytes
        self.memory = system.allocate(module.threads * scratch_bytes + arena_bytes)
        self.frame = (ctypes.c_uint64 * max(abi.frame_layout(e).arguments.stop for e in entries))()
        self.frame[Frame.POOL] = POOL.address
        self.frame[Frame.THREADS] = module.threads
        self.frame[Frame.WEIGHTS] = system.address_of(module.weights)
        self.frame[Frame.SCRATCH] = system.address_of(self.memory)
        self.frame[Frame.SCRATCH_BYTES] = scratch_bytes
        self.frame[Frame.ARENA] = self.frame[Frame.SCRATCH] + module.threads * scratch_bytes


class CpuModule:
    device_seconds = None  # only a GPU has a clock of its own

    def __init__(self, contents: Contents, threads: int | None) -> None:
        header = self.header = contents.header
        _check_runs_here(header)
        self.threads = min(threads or host.cpu_allowance(), abi.MOST_THREADS)
        self.code = system.Executable(contents.image)
        self.weights = np.frombuffer(contents.weights, np.uint8)
        starts = (header.symbols[abi.entry_name(n)] for n in range(len(header.entries)))
        self._programs = [_PROGRAM(self.code.address + start) for start in starts]
        self._sizes = [lru_cache(256)(partial(resolve_sizes, entry)) for entry in header.entries]
        self._idle: list[_Workspace] = []
        self.profile: Profile | None = None  # while there is one, calls add to it

    def accept(self, port: Port, value: Any) -> Array:
        return as_array(port, value)

    def call(self, body: Block, inputs: Sequence[Array]) -> list[Array]:
        return run_function(body, inputs, self._run)

    def _run(
        self, number: int, inputs: Sequence[Array], symbols: Mapping[Symbol, int]
    ) -> list[Array]:
        entry = self.header.entries[number]
        extents = tuple([symbols[symbol] for symbol in entry.symbols])
        sizes = self._sizes[number](extents)
        if POOL.threads < self.threads:
            POOL.grow(self.threads, self.code, self.header.symbols[abi.WORKER])
        outputs = [
            new_result(s, x.dtype.numpy) for s, x in zip(sizes.outputs, entry.outputs, strict=True)
        ]
        workspace = self._workspace(sizes.arena_bytes)
        frame = workspace.frame
        words: list[Any] = [*extents, *map(system.address_of, (*inputs, *outputs))]
        frame[Frame.WORDS : Frame.WORDS + len(words)] = words
        if self.profile is None:
            self._programs[number](frame)
        else:
            log = self.profile.new_log(number)
            frame[Frame.LOG] = system.address_of(log)
            self._programs[number](frame)
            frame[Frame.LOG] = 0
            self.profile.add(number, log, self.code.address, symbols)
        if frame[Frame.FAULT]:
            raise Error(ctypes.string_at(frame[Frame.FAULT]).decode())
        self._idle.append(workspace)
        return outputs

    def _workspace(self, arena_bytes: int) -> _Workspace:
        try:
            workspace = self._idle.pop()
        except IndexError:
            return _Workspace(self, arena_bytes)
        if workspace.arena_bytes >= arena_bytes:
            return workspace
        # Sizes that creep up, as a decoder's do, should not need new memory at each call.
        roomy = max(arena_bytes, workspace.arena_bytes * 3 // 2)
        del workspace
        return _Workspace(self, roomy)
