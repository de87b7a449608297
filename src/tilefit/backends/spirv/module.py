"""A SPIR-V module's declarations: each type, constant and capability once, and only if used."""

from __future__ import annotations

import struct
from collections.abc import Hashable
from typing import TypeAlias

from tilefit.backends.spirv import codes
from tilefit.backends.spirv.codes import Capability, Decoration, MemoryModel, Mode, Op, Storage
from tilefit.ir.dtypes import BOOL, F64, DType

Id: TypeAlias = int

_INTEGER_NEEDS = {
    8: Capability.StorageBuffer8BitAccess,  # narrow integers are only ever stored
    16: Capability.StorageBuffer16BitAccess,
    64: Capability.Int64,
}
_FLOAT_NEEDS = {16: Capability.Float16, 64: Capability.Float64}


def instruction(op: Op, *operands: int) -> tuple[int, ...]:
    return (len(operands) + 1 << 16 | op, *operands)


def _text(text: str) -> tuple[int, ...]:
    data = text.encode(errors="replace")
    count = len(data) // 4 + 1
    return struct.unpack(f"<{count}I", data.ljust(4 * count, b"\0"))


class Module:
    """Integer types are all unsigned, since in SPIR-V it is the instruction that has a sign."""

    def __init__(self) -> None:
        self.types: list[Id] = [0]  # of each id that is a value
        self.capabilities = {Capability.Shader}
        self.decorations: list[int] = []
        self.functions: list[int] = []
        self._names: list[int] = []
        self._declarations: list[int] = []
        self._inputs: list[Id] = []
        self._declared: dict[Hashable, Id] = {}
        self.glsl = self.fresh()
        self.void, self.boolean = self.type(Op.TypeVoid), self.type(Op.TypeBool)
        self.word = self.integer(32)

    def fresh(self, type_: Id = 0) -> Id:
        self.types.append(type_)
        return len(self.types) - 1

    def declare(self, op: Op, type_: Id, *operands: int) -> Id:
        """Something new: a value of this type, or a type if that is 0."""
        result = self.fresh(type_)
        ids = (type_, result) if type_ else (result,)
        self._declarations += instruction(op, *ids, *operands)
        return result

    def once(self, op: Op, type_: Id, *operands: int) -> Id:
        key = op, type_, operands
        result = self._declared.get(key)
        if result is None:
            result = self._declared[key] = self.declare(op, type_, *operands)
        return result

    def type(self, op: Op, *operands: int) -> Id:
        return self.once(op, 0, *operands)

    def integer(self, bits: int) -> Id:
        self.capabilities.add(_INTEGER_NEEDS.get(bits, Capability.Shader))
        return self.type(Op.TypeInt, bits, 0)

    def floating(self, bits: int) -> Id:
        self.capabilities.add(_FLOAT_NEEDS.get(bits, Capability.Shader))
        return self.type(Op.TypeFloat, bits)

    def scalar(self, dtype: DType) -> Id:
        """The type that values are computed in. Narrow integers fill a word, extended."""
        if dtype.is_float:
            return self.floating(8 * dtype.size)
        return self.boolean if dtype is BOOL else self.integer(64) if dtype.size == 8 else self.word

    def unit(self, size: int) -> Id:
        """The type that moves this many bytes at once."""
        if size <= 4:
            return self.integer(8 * size)
        return self.type(Op.TypeVector, self.word, size // 4)

    def pointer(self, storage: Storage, type_: Id) -> Id:
        return self.type(Op.TypePointer, storage, type_)

    def number(self, value: int) -> Id:
        return self._declared.get(value) or self._declared.setdefault(
            value, self.once(Op.Constant, self.word, value & 0xFFFFFFFF)
        )

    def constant(self, value: float, dtype: DType) -> Id:
        if dtype is BOOL:
            return self.once(Op.ConstantTrue if value else Op.ConstantFalse, self.boolean)
        if dtype.is_float:
            bits = int.from_bytes(struct.pack("<d" if dtype is F64 else "<f", value), "little")
        else:
            bits = int(value)
        low, high = bits & 0xFFFFFFFF, bits >> 32 & 0xFFFFFFFF
        words = (low, high) if dtype.size == 8 else (low,)
        return self.once(Op.Constant, self.scalar(dtype), *words)

    def variable(self, storage: Storage, type_: Id, name: str) -> Id:
        result = self.declare(Op.Variable, self.pointer(storage, type_), storage)
        self._names += instruction(Op.Name, result, *_text(name))
        if storage is Storage.Input:
            self._inputs.append(result)
        return result

    def decorate(self, target: Id, decoration: Decoration, *operands: int) -> None:
        self.decorations += instruction(Op.Decorate, target, decoration, *operands)

    def block(self, *members: Id) -> Id:
        """The type of a binding, or of the push constants. All but the last member are words."""
        result = self.declare(Op.TypeStruct, 0, *members)
        self.decorate(result, Decoration.Block)
        for n in range(len(members)):
            self.decorations += instruction(Op.MemberDecorate, result, n, Decoration.Offset, 4 * n)
        return result

    @property
    def has_vulkan_model(self) -> bool:
        return Capability.VulkanMemoryModel in self.capabilities

    def assemble(self, entry: Id, threads: int, has_float_controls: bool) -> bytes:
        modes = list(instruction(Op.ExecutionMode, entry, Mode.LocalSize, threads, 1, 1))
        for bits in (32, 64):
            if has_float_controls and (Op.TypeFloat, 0, (bits,)) in self._declared:
                self.capabilities.add(Capability.SignedZeroInfNanPreserve)
                modes += instruction(Op.ExecutionMode, entry, Mode.SignedZeroInfNanPreserve, bits)
        words = [codes.MAGIC, codes.VERSION, 0, len(self.types), 0]
        for capability in sorted(self.capabilities):
            words += instruction(Op.Capability, capability)
        for capability, extension in codes.EXTENSIONS.items():
            if capability in self.capabilities:
                words += instruction(Op.Extension, *_text(extension))
        model = MemoryModel.Vulkan if self.has_vulkan_model else MemoryModel.GLSL450
        words += instruction(Op.ExtInstImport, self.glsl, *_text("GLSL.std.450"))
        words += instruction(Op.MemoryModel, codes.LOGICAL_ADDRESSING, model)
        words += instruction(
            Op.EntryPoint, codes.COMPUTE_STAGE, entry, *_text("main"), *self._inputs
        )
        for section in (modes, self._names, self.decorations, self._declarations, self.functions):
            words += section
        return struct.pack(f"<{len(words)}I", *words)
