"""The CPU device."""

from __future__ import annotations

import ctypes
import time
from collections.abc import Mapping, Sequence
from functools import cache, partial
from typing import TYPE_CHECKING, Any

import numpy as np

from tilefit.artifact import abi
from tilefit.artifact.abi import Frame
from tilefit.artifact.contents import Contents, Header
from tilefit.errors import Error
from tilefit.ir.control import Block
from tilefit.ir.dtypes import Array
from tilefit.ir.evaluation import evaluate
from tilefit.ir.index import Symbol
from tilefit.runtime import host
from tilefit.runtime.arguments import as_array
from tilefit.runtime.control import Run, run_function
from tilefit.runtime.interrupts import LONG_CYCLES, call_interruptibly
from tilefit.runtime.machine import Machine
from tilefit.runtime.native import Held, NativeFunction
from tilefit.runtime.parameters import Value, packings
from tilefit.runtime.resources import cpu_allowance
from tilefit.runtime.session import Program
from tilefit.runtime.sizes import new_result, resolve_sizes
from tilefit.runtime.system import address_of

if TYPE_CHECKING:
    from tilefit.runtime.profile import Profile


def _check_runs_here(header: Header) -> None:
    graphs, functions = range(len(header.entries)), range(len(header.layouts))
    for name in (abi.WORKER, *map(abi.entry_name, graphs), *map(abi.function_name, functions)):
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


class _Graphs:
    """Runs one graph at a time: for the tools, and for modules that have no code for functions."""

    def __init__(self, machine: Machine) -> None:
        self._machine, self._entry_point = machine, cache(machine.entry_point)
        self._idle: list[tuple[ctypes.Array[ctypes.c_int64], Array, Array]] = []

    def _workspace(self, arena_bytes: int) -> tuple[ctypes.Array[ctypes.c_int64], Array, Array]:
        try:
            frame, scratch, arena = self._idle.pop()
        except IndexError:
            frame = (ctypes.c_int64 * self._machine.frame_words)()
            scratch, arena = self._machine.fill_frame(frame, 0), np.empty(0, np.uint8)
        if len(arena) < arena_bytes:
            arena = self._machine.blocks.take(arena_bytes, max(arena_bytes, len(arena) * 3 // 2))
        frame[Frame.ARENA] = address_of(arena)
        return frame, scratch, arena

    def run(
        self,
        number: int,
        operands: Sequence[Array],
        symbols: Mapping[Symbol, int],
        into: list[Array] | None = None,
    ) -> list[Array]:
        machine, profile = self._machine, self._machine.profile
        entry, native = machine.header.entries[number], self._entry_point(abi.entry_name(number))
        extents = [symbols[symbol] for symbol in entry.symbols]
        shapes, arena_bytes = resolve_sizes(entry, extents)
        results = into or [
            new_result(n, x.dtype.numpy) for n, x in zip(shapes, entry.outputs, strict=True)
        ]
        frame, *_ = workspace = self._workspace(arena_bytes)
        words: list[Any] = [*extents, *map(address_of, (*operands, *results))]
        frame[Frame.WORDS : Frame.WORDS + len(words)] = words
        if machine.pool.threads < machine.threads:
            machine.start_threads()
        if profile:
            profile.start_graph(number, extents)
            frame[Frame.LOG] = profile.position
        start = time.perf_counter()
        if evaluate(entry.cycles, symbols) < LONG_CYCLES:
            native(frame)
        else:
            call_interruptibly(native, frame, Frame.FAULT, (machine, workspace))
        if profile:
            profile.native_seconds += time.perf_counter() - start
            profile.position, frame[Frame.LOG] = frame[Frame.LOG], 0
        if frame[Frame.FAULT]:
            raise Error(ctypes.string_at(frame[Frame.FAULT]).decode())
        self._idle.append(workspace)
        return results

    def interpret(self, body: Block, inputs: Sequence[Array], *_: object) -> list[Array]:
        return run_function(body, inputs, self.run)


def _pack(machine: Machine, values: Sequence[Value]) -> None:
    graphs = _Graphs(machine)
    for (graph, _, offset, size), arrays in packings(machine.header, values):
        place = machine.weights[offset : offset + size]
        if graph is None:
            place[:] = arrays[0].reshape(-1).view(np.uint8)
        else:
            graphs.run(graph, arrays, {}, [place])


def _program(machine: Machine, graphs: _Graphs, number: int) -> Program:
    if machine.header.layouts:
        return NativeFunction(machine, number).call
    return partial(graphs.interpret, machine.header.functions[number].body)


class CpuModule:
    """Nothing here is in a reference cycle, so dropping a model frees its memory at once."""

    device_seconds = None  # only a GPU has a clock of its own
    accept = staticmethod(as_array)

    def __init__(
        self, contents: Contents, threads: int | None, values: Sequence[Value] = ()
    ) -> None:
        self.header = contents.header
        _check_runs_here(self.header)
        self.threads = min(threads or cpu_allowance(), abi.MOST_THREADS)
        self._machine = Machine(contents, self.threads)
        _pack(self._machine, values)
        self._graphs = _Graphs(self._machine)
        self.program = cache(partial(_program, self._machine, self._graphs))

    def graph(self, number: int) -> Run:
        """It takes contiguous arrays of the right types, and the value of each symbol."""
        return partial(self._graphs.run, number)

    def keep(self, value: Array) -> Array:
        """The value as calls read it without a copy."""
        return value

    def hold(self, array: Array) -> Held:
        block = self._machine.blocks.take(array.nbytes, array.nbytes * 3 // 2)
        np.ndarray(array.shape, array.dtype, block)[...] = array
        return Held(block, array.shape, array.dtype)

    def start_profile(self) -> Profile:
        """Later calls add to it."""
        from tilefit.runtime.profile import Profile

        self._machine.profile = Profile(self.header, self._machine.code.address)
        return self._machine.profile
