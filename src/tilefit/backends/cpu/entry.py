"""A graph as LLVM functions: `void entry(frame)` makes every launch in turn.

The launches of a large graph repeat a few formulas many times. So its entry point evaluates each
formula once, into the frame, and `tilefit_launch_all` takes the launches from a table.
"""

from __future__ import annotations

import struct
from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple, TypeAlias

from tilefit.artifact.abi import Frame, frame_layout
from tilefit.backends.llvm.text import LlvmFunction, Value, integer
from tilefit.backends.llvm.values import Values
from tilefit.errors import InternalError
from tilefit.ir.index import Index, Symbol, split_constant
from tilefit.ir.kernel import Read
from tilefit.ir.program import Launch, Place, Program

# Short functions keep stack frames small, and compile time linear in the number of launches.
_STEPS_PER_PART = 12
_MOST_DIRECT_LAUNCHES = 32  # a table costs each launch some nanoseconds
_FRAME = Value("ptr", "%frame")


class _Address(NamedTuple):
    base: int  # a word of the frame
    offset: Index


class _Tasks(NamedTuple):
    """A number of tasks, or none if a flag differs or if a copy has nothing to do."""

    number: Index
    only_if: tuple[_Address, bool] | None
    unless_same: tuple[_Address, ...]


_Word: TypeAlias = "Index | _Address | _Tasks | str"  # the last is a kernel's name


class EntryPoint:
    def __init__(self, program: Program, name: str) -> None:
        self._name, self._layout = name, frame_layout(program.entry)
        self._symbols = dict(zip(program.entry.symbols, self._layout.symbols, strict=True))
        self._declared = dict.fromkeys(
            f"declare hidden void @{k.name}(ptr, i64, i64, ptr)" for k in program.kernels
        )
        self._shared: dict[_Word, int] = {}  # the word of the frame that holds each
        self._launches = list(map(self._words, program.launches))
        self._table = self._tabulate() if len(self._launches) > _MOST_DIRECT_LAUNCHES else None

    @property
    def shared_words(self) -> int:
        """How many words of the frame it needs after a launch's arguments."""
        return len(self._shared)

    def text(self) -> str:
        entry, definitions = _Part(self._symbols), []
        arguments = self._layout.arguments.start
        steps: list[Callable[[_Part], None]]
        if self._table is None:
            steps = [partial(_Part.launch, words=x, arguments=arguments) for x in self._launches]
        else:
            steps = [partial(_Part.store, word=x, at=at) for x, at in self._shared.items()]
        entry.function.line(f"store {_FRAME}, {entry.place(arguments)}")
        for number, first in enumerate(range(0, len(steps), _STEPS_PER_PART)):
            part, header = _Part(self._symbols), f"void @{self._name}_{number}({_FRAME})"
            for step in steps[first : first + _STEPS_PER_PART]:
                part.function.region.known.clear()  # a value that is kept could need a stack slot
                step(part)
            definitions.append(part.definition(header))
            self._declared |= part.function.globals
            entry.function.line(f"call {header}")
        if self._table is not None:
            table = entry.function.constant(self._table)
            entry.call("tilefit_launch_all", _FRAME, entry.place(arguments), table)
        definitions.append(entry.definition(f"void @{self._name}({_FRAME})"))
        return "\n".join([*self._declared, *entry.function.globals, *definitions])

    def _address(self, place: Place) -> _Address:
        if place.region in ("input", "output"):
            assert isinstance(place.position, int)
            slots = self._layout.inputs if place.region == "input" else self._layout.outputs
            return _Address(slots[place.position], 0)
        return _Address(Frame.ARENA if place.region == "arena" else Frame.WEIGHTS, place.position)

    def _words(self, launch: Launch) -> list[_Word]:
        """The kernel, its tasks, its cycles, and then its arguments."""
        kernel, addresses = launch.kernel, tuple(map(self._address, launch.arguments))
        tasks: _Word = launch.renamed(kernel.tasks)
        if launch.only_if or launch.is_donation:
            flag = launch.only_if and (self._address(launch.only_if[0]), launch.only_if[1])
            tasks = _Tasks(launch.renamed(kernel.tasks), flag, addresses * launch.is_donation)
        return [kernel.name, tasks, launch.renamed(kernel.cycles), *addresses, *launch.symbols]

    def _tabulate(self) -> bytes:
        """In the form that `tilefit_launch_all` describes."""
        rows = []
        for words in self._launches:
            rows.append(struct.pack("<I", len(words)))
            rows += [struct.pack("<Iq", *self._as_sum(word)) for word in words]
        return b"".join([*rows, bytes(4)])

    def _as_sum(self, word: _Word) -> tuple[int, int]:
        """A word of the frame, and a number to add to it."""
        number = 0
        if isinstance(word, Symbol):
            return self._symbols[word], 0
        if isinstance(word, int):
            word, number = 0, word
        elif isinstance(word, _Address):
            varying, number = split_constant(word.offset)
            word = _Address(word.base, varying)
        if isinstance(word, _Address) and word.offset == 0:
            at = word.base
        else:
            at = self._shared.setdefault(word, self._layout.arguments.stop + len(self._shared))
        return at, int(integer(number).ref)


class _Part(Values):
    def __init__(self, symbols: dict[Symbol, int]) -> None:
        super().__init__(LlvmFunction())
        self._symbols = symbols

    def read(self, read: Read) -> Value:
        raise InternalError("a program reads no tensor")

    def symbol(self, symbol: Symbol) -> Value:
        # Volatile, or LLVM would keep every symbol in a stack slot between its uses.
        return self.function.emit("i64", f"load volatile i64, {self.place(self._symbols[symbol])}")

    def place(self, at: int) -> Value:
        return self.function.offset(_FRAME, "i64", integer(at))

    def definition(self, header: str) -> str:
        self.function.line("ret void")
        return self.function.definition(header)

    def call(self, name: str, *arguments: Value) -> None:
        types = ", ".join(argument.type for argument in arguments)
        self.function.globals[f"declare hidden void @{name}({types})"] = None
        self.function.line(f"call void @{name}({', '.join(map(str, arguments))})")

    def store(self, word: _Word, at: int) -> None:
        self.function.line(f"store {self._value(word)}, {self.place(at)}")

    def launch(self, words: Sequence[_Word], arguments: int) -> None:
        for at, word in enumerate(words[3:], arguments + 1):
            self.store(word, at)
        kernel, tasks, cycles = map(self._value, words[:3])
        self.call("tilefit_launch", _FRAME, kernel, self.place(arguments), tasks, cycles)

    def _value(self, word: _Word) -> Value:
        function = self.function
        if isinstance(word, str):
            return Value("ptr", f"@{word}")
        if isinstance(word, _Address):
            base = function.word(_FRAME, word.base, "ptr")
            return function.offset(base, "i8", self.index(word.offset))
        if not isinstance(word, _Tasks):
            return self.index(word)
        tasks = self.index(word.number)
        if word.unless_same:
            result, source = map(self._value, word.unless_same)
            same = function.binary("icmp eq", result, source, "i1")
            tasks = function.select(same, integer(0), tasks)
        if word.only_if:
            address, wanted = word.only_if  # a weight, so it may be read at any time
            flag = function.emit("i8", f"load i8, {self._value(address)}")
            runs = function.binary("icmp ne" if wanted else "icmp eq", flag, integer(0, 8), "i1")
            tasks = function.select(runs, tasks, integer(0))
        return tasks
