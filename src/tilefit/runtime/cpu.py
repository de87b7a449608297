"""The CPU device: a module's code in memory, and one native call for each graph."""

from __future__ import annotations

import ctypes
import struct
from collections.abc import Callable, Mapping, Sequence
from functools import cache, partial
from typing import TYPE_CHECKING, Any

import numpy as np

from tilefit.artifact.contents import Contents, Header
from tilefit.errors import Error
from tilefit.ir.control import Block, Call
from tilefit.ir.dtypes import Array
from tilefit.ir.index import Symbol
from tilefit.runtime import abi, host, system
from tilefit.runtime.abi import Frame
from tilefit.runtime.arguments import as_array, shape_reader
from tilefit.runtime.control import run_function
from tilefit.runtime.pool import POOL
from tilefit.runtime.results import Results
from tilefit.runtime.sizes import sizer
from tilefit.runtime.system import address_of

if TYPE_CHECKING:
    from tilefit.runtime.profile import Profile

_NATIVE = ctypes.CFUNCTYPE(None)  # releases the GIL, and passes an array as its address
_Program = Callable[[Sequence[Array], Sequence[int]], list[Array]]  # on inputs and extents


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

    def __init__(self, machine: _Machine, arena_bytes: int) -> None:
        header, threads = machine.header, machine.threads
        self.arena_bytes = arena_bytes
        self.memory = system.allocate(threads * header.scratch_bytes + arena_bytes)
        words = max(abi.frame_layout(entry).arguments.stop for entry in header.entries)
        frame = self.frame = (ctypes.c_uint64 * words)()
        frame[Frame.POOL] = POOL.address
        frame[Frame.THREADS] = threads
        frame[Frame.WEIGHTS] = address_of(machine.weights)
        frame[Frame.SCRATCH] = address_of(self.memory)
        frame[Frame.SCRATCH_BYTES] = header.scratch_bytes
        frame[Frame.ARENA] = frame[Frame.SCRATCH] + threads * header.scratch_bytes


class _Machine:
    """What a module's programs share."""

    def __init__(self, contents: Contents, threads: int) -> None:
        self.header, self.threads = contents.header, threads
        self.code = system.Executable(contents.image)
        self.weights = np.frombuffer(contents.weights, np.uint8)
        self.results = Results(max((len(e.outputs) for e in self.header.entries), default=0) + 1)
        self.idle: list[_Workspace] = []
        self.profile: Profile | None = None

    def workspace(self, arena_bytes: int) -> _Workspace:
        try:
            workspace = self.idle.pop()
        except IndexError:
            return _Workspace(self, arena_bytes)
        if workspace.arena_bytes >= arena_bytes:
            return workspace
        # Sizes that creep up, as a decoder's do, should not need new memory at each call.
        roomy = max(arena_bytes, workspace.arena_bytes * 3 // 2)
        del workspace
        return _Workspace(self, roomy)


def _program(machine: _Machine, number: int) -> _Program:
    """All that can be looked up once is, since a small model's call takes a few microseconds."""
    header = machine.header
    entry = header.entries[number]
    native = _NATIVE(machine.code.address + header.symbols[abi.entry_name(number)])
    sizes, dtypes = sizer(entry), [tensor.dtype.numpy for tensor in entry.outputs]
    fill = struct.Struct(f"{abi.frame_layout(entry).outputs.stop - Frame.WORDS}Q").pack_into
    new, start, fault = machine.results.new, 8 * Frame.WORDS, int(Frame.FAULT)

    def run(inputs: Sequence[Array], extents: Sequence[int]) -> list[Array]:
        shapes, arena_bytes = sizes(*extents)
        if POOL.threads < machine.threads:
            POOL.grow(machine.threads, machine.code, header.symbols[abi.WORKER])
        outputs = list(map(new, shapes, dtypes))
        workspace = machine.workspace(arena_bytes)
        frame = workspace.frame
        fill(frame, start, *extents, *map(address_of, inputs), *map(address_of, outputs))
        if machine.profile is None:
            native(frame)
        else:
            log = machine.profile.new_log(number)
            frame[Frame.LOG] = address_of(log)
            native(frame)
            frame[Frame.LOG] = 0
            machine.profile.add(number, log, machine.code.address, extents)
        if frame[fault]:
            raise Error(ctypes.string_at(frame[fault]).decode())
        machine.idle.append(workspace)
        return outputs

    return run


class CpuModule:
    """Nothing here is in a reference cycle, so dropping a model frees its memory at once."""

    device_seconds = None  # only a GPU has a clock of its own

    def __init__(self, contents: Contents, threads: int | None) -> None:
        self.header = contents.header
        _check_runs_here(self.header)
        self.threads = min(threads or host.cpu_allowance(), abi.MOST_THREADS)
        self._machine = _Machine(contents, self.threads)
        self._program = cache(partial(_program, self._machine))

    def start_profile(self) -> Profile:
        """Later calls add to it."""
        from tilefit.runtime.profile import Profile

        self._machine.profile = Profile(self.header)
        return self._machine.profile

    def function(self, number: int) -> Callable[[Sequence[Any]], Sequence[Array]]:
        """It takes the inputs in order, as the user gave them."""
        body, signature = self.header.functions[number].body, self.header.signatures[number]
        ports, call = signature.inputs, _only_call(body)
        symbols = self.header.entries[call.graph].symbols if call else ()
        order = [body.parameters.index(x) for x in call.operands] if call else range(len(ports))
        read = shape_reader(signature, order, symbols)
        if call is None:
            return lambda values: run_function(
                body, read(*map(as_array, ports, values))[0], self._run
            )
        program = self._program(call.graph)
        return lambda values: program(*read(*map(as_array, ports, values)))

    def _run(
        self, number: int, inputs: Sequence[Array], symbols: Mapping[Symbol, int]
    ) -> list[Array]:
        extents = [symbols[symbol] for symbol in self.header.entries[number].symbols]
        return self._program(number)(inputs, extents)


def _only_call(body: Block) -> Call | None:
    """The step that is all there is to most functions."""
    match body.steps:
        case [Call() as call] if call.results == body.results:
            return call
    return None
