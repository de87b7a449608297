"""The CPU device: a module's code in memory, and one native call for each inference."""

from __future__ import annotations

import ctypes
from collections.abc import Sequence
from functools import lru_cache, partial

import numpy as np

from tilefit.artifact.contents import Contents, Header
from tilefit.errors import Error
from tilefit.ir.dtypes import Array, type_text
from tilefit.runtime import abi, host, system
from tilefit.runtime.abi import Frame
from tilefit.runtime.arguments import Sizes, resolve
from tilefit.runtime.pool import POOL


def _check_runs_here(header: Header) -> None:
    remedy = "compile the model again with --target cpu"
    if header.abi != abi.VERSION:
        raise Error(f"the module is from {header.producer}, which is too new; upgrade tilefit")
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

    def __init__(self, function: CpuFunction, arena_bytes: int) -> None:
        module = function.module
        scratch_bytes = module.header.scratch_bytes
        self.arena_bytes = arena_bytes
        self.memory = system.allocate(module.threads * scratch_bytes + arena_bytes)
        self.frame = (ctypes.c_uint64 * abi.frame_layout(function.signature).outputs.stop)()
        self.frame[Frame.POOL] = POOL.address
        self.frame[Frame.THREADS] = module.threads
        self.frame[Frame.WEIGHTS] = system.address_of(module.weights)
        self.frame[Frame.SCRATCH] = system.address_of(self.memory)
        self.frame[Frame.SCRATCH_BYTES] = scratch_bytes
        self.frame[Frame.ARENA] = self.frame[Frame.SCRATCH] + module.threads * scratch_bytes


class CpuModule:
    def __init__(self, contents: Contents, threads: int | None) -> None:
        _check_runs_here(contents.header)
        self.header = contents.header
        self.threads = min(threads or host.cpu_allowance(), abi.MOST_THREADS)
        self.code = system.Executable(contents.image)
        self.weights = np.frombuffer(contents.weights, np.uint8)


class CpuFunction:
    def __init__(self, module: CpuModule, number: int) -> None:
        self.module = module
        self.signature = module.header.signatures[number]
        entry = module.code.address + module.header.entries[number]
        self._entry = ctypes.CFUNCTYPE(None, ctypes.c_void_p)(entry)  # releases the GIL
        self._sizes = lru_cache(maxsize=256)(partial(resolve, self.signature))
        self._idle: list[_Workspace] = []

    def __call__(self, inputs: Sequence[Array]) -> list[Array]:
        module, sizes = self.module, self._sizes(tuple([array.shape for array in inputs]))
        if POOL.threads < module.threads:
            POOL.grow(module.threads, module.code, module.header.symbols[abi.WORKER])
        outputs = self._outputs(sizes)
        workspace = self._workspace(sizes.arena_bytes)
        frame = workspace.frame
        frame[Frame.WORDS :] = [*sizes.symbols, *map(system.address_of, (*inputs, *outputs))]
        self._entry(frame)
        if frame[Frame.FAULT]:
            raise Error(ctypes.string_at(frame[Frame.FAULT]).decode())
        self._idle.append(workspace)
        return outputs

    def _outputs(self, sizes: Sizes) -> list[Array]:
        outputs = []
        for port, shape in zip(self.signature.outputs, sizes.outputs, strict=True):
            try:
                outputs.append(np.empty(shape, port.dtype.numpy))
            except (MemoryError, ValueError):
                result = type_text(shape, port.dtype)
                raise Error(f"there is not enough memory for a result of {result}") from None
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
