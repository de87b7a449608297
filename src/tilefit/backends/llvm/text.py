"""Writes one LLVM function as text.

LLVM's optimiser is skipped to save compile time, so the two things that we need from it happen
here: equal instructions are emitted once, and each is placed outside the loops that it can leave.
"""

from __future__ import annotations

import struct
from collections.abc import Hashable
from dataclasses import dataclass, field
from functools import cache, lru_cache
from typing import NamedTuple

from tilefit.ir.dtypes import BOOL, F32, U8, DType


class Value(NamedTuple):
    type: str
    ref: str
    depth: int = 0  # of the region that defines it

    def __str__(self) -> str:
        return f"{self.type} {self.ref}"


@cache
def type_of(dtype: DType, lanes: int = 1) -> str:
    if dtype.is_float:
        element = "float" if dtype is F32 else "double"
    else:
        element = "i1" if dtype is BOOL else f"i{8 * dtype.size}"
    return element if lanes == 1 else f"<{lanes} x {element}>"


def in_memory(dtype: DType) -> DType:
    return U8 if dtype is BOOL else dtype


@cache
def mangled(dtype: DType, lanes: int) -> str:
    """A type as the names of intrinsics spell it."""
    element = f"f{8 * dtype.size}" if dtype.is_float else type_of(dtype)
    return element if lanes == 1 else f"v{lanes}{element}"


def literal(value: float, dtype: DType, lanes: int = 1) -> Value:
    text = f"0x{struct.pack('>d', value).hex()}" if dtype.is_float else str(int(value))
    return Value(type_of(dtype, lanes), text if lanes == 1 else f"splat ({type_of(dtype)} {text})")


@lru_cache(1 << 10)
def integer(value: int, bits: int = 64) -> Value:
    half = 1 << bits - 1
    return Value(f"i{bits}", str((value + half) % (2 * half) - half))


@dataclass
class Region:
    """The body of a function, loop or branch."""

    label: str  # of the block that is being written
    floor: int  # the outermost depth that instructions may move out to
    lines: list[str] = field(default_factory=list)
    known: dict[Hashable, Value] = field(default_factory=dict)
    pointers: dict[Hashable, Value] = field(default_factory=dict)  # before their constant offsets


class LlvmFunction:
    def __init__(self) -> None:
        self.regions = [Region("entry", 0)]
        self.globals: dict[str, None] = {}
        self._constants: dict[bytes, Value] = {}
        self._names = 0

    @property
    def depth(self) -> int:
        return len(self.regions) - 1

    @property
    def region(self) -> Region:
        return self.regions[-1]

    def fresh(self, stem: str) -> str:
        self._names += 1
        return f"{stem}{self._names}"

    def line(self, text: str) -> None:
        self.region.lines.append(text)

    def recall(self, key: Hashable) -> Value | None:
        for region in self.regions:
            if key in region.known:
                return region.known[key]
        return None

    def emit(self, type_: str, instruction: str, depth: int | None = None) -> Value:
        """An instruction whose place in the order matters."""
        depth, ref = len(self.regions) - 1 if depth is None else depth, self.fresh("%v")
        self.regions[depth].lines.append(f"{ref} = {instruction}")
        return Value(type_, ref, depth)

    def pure(self, type_: str, instruction: str, *operands: Value) -> Value:
        """An instruction that is safe anywhere after its operands. With none, it stays here."""
        regions, depth = self.regions, -1
        for _, ref, own in operands:
            if own > depth and ref[0] == "%":
                depth = own
        for region in regions[depth:] if depth > 0 else regions:
            if instruction in region.known:
                return region.known[instruction]
        # A vector of i1 that crosses blocks is packed and unpacked at some cost.
        stays = depth < 0 or type_.endswith("x i1>")
        depth = len(regions) - 1 if stays else max(regions[-1].floor, depth)
        value = regions[depth].known[instruction] = self.emit(type_, instruction, depth)
        return value

    def binary(self, op: str, left: Value, right: Value, type_: str | None = None) -> Value:
        return self.pure(type_ or left.type, f"{op} {left}, {right.ref}", left, right)

    def convert(self, op: str, value: Value, type_: str) -> Value:
        return self.pure(type_, f"{op} {value} to {type_}", value)

    def select(self, condition: Value, if_true: Value, if_false: Value) -> Value:
        instruction = f"select {condition}, {if_true}, {if_false}"
        return self.pure(if_true.type, instruction, condition, if_true, if_false)

    def call_text(self, type_: str, name: str, *arguments: Value) -> str:
        self.globals[f"declare {type_} @{name}({', '.join([a.type for a in arguments])})"] = None
        return f"call {type_} @{name}({', '.join([f'{a.type} {a.ref}' for a in arguments])})"

    def intrinsic(self, type_: str, name: str, *arguments: Value) -> Value:
        return self.pure(type_, self.call_text(type_, f"llvm.{name}", *arguments), *arguments)

    def offset(self, pointer: Value, element: str, count: Value) -> Value:
        """A constant offset stays with its use, where it folds into the addressing mode."""
        if count.ref == "0":
            return pointer
        operands = (pointer, count) if count.ref[0] == "%" else ()
        text = f"getelementptr {element}, {pointer.type} {pointer.ref}, {count.type} {count.ref}"
        return self.pure(pointer.type, text, *operands)

    def word(self, table: Value, position: int, type_: str) -> Value:
        return self.emit(type_, f"load {type_}, {self.offset(table, 'i64', integer(position))}")

    def text_constant(self, text: str) -> Value:
        return self.constant(text.encode(errors="replace") + b"\0")

    def constant(self, data: bytes) -> Value:
        if data not in self._constants:
            name, escaped = self.fresh("@data"), "\\" + data.hex("\\")
            self.globals[f'{name} = private constant [{len(data)} x i8] c"{escaped}"'] = None
            self._constants[data] = Value("ptr", name)
        return self._constants[data]

    def definition(self, header: str, linkage: str = "hidden", traits: str = "#0") -> str:
        opening = f"define {linkage} {header} {traits} {{"
        return "\n".join([opening, "entry:", *self.region.lines, "}\n"])
