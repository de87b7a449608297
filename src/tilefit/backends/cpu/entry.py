"""A graph as LLVM functions: `void entry(frame)` makes every launch in turn."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from itertools import chain

from tilefit.artifact.abi import Frame, FrameLayout, frame_layout
from tilefit.backends.llvm.text import LlvmFunction, Value, integer
from tilefit.backends.llvm.values import Values
from tilefit.errors import InternalError
from tilefit.ir.index import Symbol
from tilefit.ir.kernel import Read
from tilefit.ir.program import Launch, Place, Program

# Short functions keep stack frames small, and compile time linear in the number of launches.
_LAUNCHES_PER_PART = 12
_FRAME = Value("ptr", "%frame")


def entry_functions(program: Program, name: str) -> str:
    entry = LlvmFunction()
    declared = dict.fromkeys(
        f"declare hidden void @{k.name}(ptr, i64, i64, ptr)" for k in program.kernels
    )
    declared["declare hidden void @tilefit_launch(ptr, ptr, ptr, i64, i64)"] = None
    definitions, layout = [], frame_layout(program.entry)
    slots = dict(zip(program.entry.symbols, layout.symbols, strict=True))
    for number, first in enumerate(range(0, len(program.launches), _LAUNCHES_PER_PART)):
        part = _Part(layout, slots, program.launches[first : first + _LAUNCHES_PER_PART])
        header = f"void @{name}_{number}({_FRAME})"
        definitions.append(part.function.definition(header))
        declared |= part.function.globals
        entry.line(f"call {header}")
    entry.line("ret void")
    return "\n".join([*declared, *definitions, entry.definition(f"void @{name}({_FRAME})")])


class _Part(Values):
    def __init__(
        self, layout: FrameLayout, slots: Mapping[Symbol, int], launches: Sequence[Launch]
    ) -> None:
        super().__init__(LlvmFunction())
        self.slots, self.layout = slots, layout
        self.arguments = self.function.offset(_FRAME, "i64", integer(self.layout.arguments.start))
        self.function.line(f"store {_FRAME}, {self.arguments}")
        for launch in launches:
            self._launch(launch)
        self.function.line("ret void")

    def read(self, read: Read) -> Value:
        raise InternalError("a program reads no tensor")

    def symbol(self, symbol: Symbol) -> Value:
        # Volatile, or LLVM would keep every symbol in a stack slot between its uses.
        slot = integer(self.slots[symbol])
        return self.function.emit(
            "i64", f"load volatile i64, {self.function.offset(_FRAME, 'i64', slot)}"
        )

    def _address(self, place: Place) -> Value:
        function = self.function
        if place.region in ("input", "output"):
            assert isinstance(place.position, int)
            slots = self.layout.inputs if place.region == "input" else self.layout.outputs
            return function.word(_FRAME, slots[place.position], "ptr")
        region = function.word(
            _FRAME, Frame.ARENA if place.region == "arena" else Frame.WEIGHTS, "ptr"
        )
        return function.offset(region, "i8", self.index(place.position))

    def _launch(self, launch: Launch) -> None:
        function, kernel = self.function, launch.kernel
        function.region.known.clear()  # a value kept across a call would need a stack slot
        words = chain(map(self._address, launch.arguments), map(self.symbol, launch.symbols))
        for position, word in enumerate(words, 1):
            function.line(
                f"store {word}, {function.offset(self.arguments, 'i64', integer(position))}"
            )
        tasks, cycles = (self.index(launch.renamed(x)) for x in (kernel.tasks, kernel.cycles))
        if launch.is_donation:
            result, source = map(self._address, launch.arguments)
            same = function.binary("icmp eq", result, source, "i1")
            tasks = function.select(same, integer(0), tasks)
        if launch.only_if:
            place, wanted = launch.only_if
            flag = function.emit("i8", f"load i8, {self._address(place)}")
            runs = function.binary("icmp ne" if wanted else "icmp eq", flag, integer(0, 8), "i1")
            tasks = function.select(runs, tasks, integer(0))
        call = f"{_FRAME}, ptr @{kernel.name}, {self.arguments}, {tasks}, {cycles}"
        function.line(f"call void @tilefit_launch({call})")
