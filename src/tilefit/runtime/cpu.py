"""The CPU device: a module's code in memory, and one native call for each graph."""

from __future__ import annotations

import ctypes
import struct
from collections.abc import Callable, Sequence
from functools import cache, partial
from typing import TYPE_CHECKING, Any

import numpy as np

from tilefit.artifact.contents import Contents, Header
from tilefit.errors import Error
from tilefit.ir.control import Block, Call
from tilefit.ir.dtypes import Array
from tilefit.ir.index import total
from tilefit.runtime import abi, host, system
from tilefit.runtime.abi import Frame
from tilefit.runtime.allowance import cpu_allowance
from tilefit.runtime.arguments import as_array, shape_reader
from tilefit.runtime.control import Run, prepare_function
from tilefit.runtime.formulas import tuple_of
from tilefit.runtime.interrupts import LONG_WORK, call_interruptibly
from tilefit.runtime.pool import thread_pool
from tilefit.runtime.results import LARGE_BYTES, Results
from tilefit.runtime.sizes import checked_formulas
from tilefit.runtime.system import address_of

if TYPE_CHECKING:
    from tilefit.runtime.profile import Profile

_NATIVE = ctypes.CFUNCTYPE(None)  # releases the GIL, and passes an array as its address


def _check_runs_here(header: Header) -> None:
    for name in (abi.WORKER, *map(abi.entry_name, range(len(header.entries)))):
        if name not in header.symbols:
            raise Error(f"the module's header makes no sense: it lacks the symbol {name}")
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
        frame[Frame.POOL] = thread_pool().address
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


def _launcher(machine: _Machine, number: int) -> Callable[..., None]:
    """It takes the arena's size, the amount of work, and the symbols, inputs and outputs."""
    header = machine.header
    entry = header.entries[number]
    native = _NATIVE(machine.code.address + header.symbols[abi.entry_name(number)])
    fill = struct.Struct(f"{abi.frame_layout(entry).outputs.stop - Frame.WORDS}Q").pack_into
    pool = thread_pool()
    start, fault = 8 * Frame.WORDS, int(Frame.FAULT)

    def launch(arena_bytes: int, work: int, words: Sequence[int]) -> None:
        if pool.threads < machine.threads:
            pool.grow(machine.threads, machine.code, header.symbols[abi.WORKER])
        workspace = machine.workspace(arena_bytes)
        frame = workspace.frame
        fill(frame, start, *words)
        if machine.profile is not None:
            log = machine.profile.new_log(number)
            frame[Frame.LOG] = address_of(log)
        if work < LONG_WORK:
            native(frame)
        else:
            call_interruptibly(native, frame, machine)
        if machine.profile is not None:
            frame[Frame.LOG] = 0
            machine.profile.add(number, log, machine.code.address, words[: len(entry.symbols)])
        if frame[fault]:
            raise Error(ctypes.string_at(frame[fault]).decode())
        machine.idle.append(workspace)

    return launch


def _program(machine: _Machine, number: int) -> Run:
    """A function without a loop, since a small graph's own work takes a microsecond."""
    entry = machine.header.entries[number]
    formulas = checked_formulas(entry.symbols, entry.requirements)
    value, name_for = formulas.value, formulas.name_for
    small, large, address = name_for(np.empty), name_for(machine.results.new), name_for(address_of)
    outputs = [f"y{n}" for n in range(len(entry.outputs))]
    for output, tensor in zip(outputs, entry.outputs, strict=True):
        extents = list(map(value, tensor.shape))
        size = "*".join([value(tensor.dtype.size), *extents])
        new = f"({small} if 0 < {size} < {LARGE_BYTES} else {large})"
        formulas.lines.append(
            f"{output} = {new}({tuple_of(extents)}, {name_for(tensor.dtype.numpy)})"
        )
    arrays = [*(f"inputs[{n}]" for n in range(entry.input_count)), *outputs]
    words = [*map(value, entry.symbols), *(f"{address}({array})" for array in arrays)]
    launch = name_for(_launcher(machine, number))
    work = total(each.launches * (each.operations + each.bytes) for each in entry.work)
    formulas.lines.append(f"{launch}({value(entry.arena_bytes)}, {value(work)}, {tuple_of(words)})")
    return formulas.function(["inputs", "known"], tuple_of(outputs))


class CpuModule:
    """Nothing here is in a reference cycle, so dropping a model frees its memory at once."""

    device_seconds = None  # only a GPU has a clock of its own

    def __init__(self, contents: Contents, threads: int | None) -> None:
        self.header = contents.header
        _check_runs_here(self.header)
        self.threads = min(threads or cpu_allowance(), abi.MOST_THREADS)
        self._machine = _Machine(contents, self.threads)
        self.graph = cache(partial(_program, self._machine))

    def keep(self, value: Array) -> Array:
        """The value as calls read it without a copy."""
        return value

    def start_profile(self) -> Profile:
        """Later calls add to it."""
        from tilefit.runtime.profile import Profile

        self._machine.profile = Profile(self.header)
        return self._machine.profile

    def function(self, number: int) -> Callable[[Sequence[Any]], Sequence[Array]]:
        """It takes the inputs in order, as the user gave them."""
        body, signature = self.header.functions[number].body, self.header.signatures[number]
        ports, call = signature.inputs, _only_call(body)
        if call is None:
            read, run = (
                shape_reader(signature, range(len(ports))),
                prepare_function(body, self.graph),
            )
            return lambda values: run(read(*map(as_array, ports, values))[0])
        read = shape_reader(signature, map(body.parameters.index, call.operands))
        program = self.graph(call.graph)
        return lambda values: program(*read(*map(as_array, ports, values)))


def _only_call(body: Block) -> Call | None:
    """The step that is all there is to most functions."""
    match body.steps:
        case [Call() as call] if call.results == body.results:
            return call
    return None
