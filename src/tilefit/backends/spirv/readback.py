"""What a SPIR-V module needs, read from its words alone."""

from __future__ import annotations

import struct
from collections.abc import Iterator

from tilefit.backends.binary import Binary
from tilefit.backends.spirv.codes import HEADER_WORDS, Capability, Mode, Op, Storage
from tilefit.ir.rounding import round_up

# Cooperative matrices also take Float16 and VulkanMemoryModel, and nothing else does.
_FEATURES: dict[int, str] = {
    Capability.Int64: "i64",
    Capability.Float64: "f64",
    Capability.StorageBuffer8BitAccess: "storage8",
    Capability.StorageBuffer16BitAccess: "storage16",
    Capability.SignedZeroInfNanPreserve: "float_controls",
    Capability.GroupNonUniformShuffle: "shuffle",
    Capability.CooperativeMatrixKHR: "cooperative_matrix",
    Capability.StorageBufferArrayDynamicIndexing: "paging",
}


def instructions(content: bytes) -> Iterator[tuple[int, tuple[int, ...]]]:
    words, at = struct.unpack(f"<{len(content) // 4}I", content), HEADER_WORDS
    while at < len(words):
        end = at + (words[at] >> 16)
        yield words[at] & 0xFFFF, words[at + 1 : end]
        at = end


def read_back(content: bytes) -> Binary:
    """Workgroup variables count at their worst order: each padded to the widest alignment."""
    features, workgroup, shared = [], (1, 1, 1), []
    layouts: dict[int, tuple[int, int]] = {}  # a type's size and alignment; a pointer's target's
    constants: dict[int, int] = {}
    for op, operands in instructions(content):
        match op, *operands:
            case Op.Decorate, *_:
                pass
            case Op.Capability, capability if capability in _FEATURES:
                features.append(_FEATURES[capability])
            case Op.ExecutionMode, _, Mode.LocalSize, x, y, z:
                workgroup = x, y, z
            case Op.Constant, _, result, value:
                constants[result] = value
            case Op.TypeInt | Op.TypeFloat, result, bits, *_:
                layouts[result] = bits // 8, bits // 8
            case Op.TypeVector, result, element, count:
                layouts[result] = (layouts[element][0] * count,) * 2
            case Op.TypeArray, result, element, length if element in layouts:
                layouts[result] = layouts[element][0] * constants[length], layouts[element][1]
            case Op.TypePointer, result, Storage.Workgroup, target:
                layouts[result] = layouts[target]
            case Op.Variable, pointer, _, Storage.Workgroup:
                shared.append(layouts[pointer])
            case Op.Function, *_:
                break
    widest = max((alignment for _, alignment in shared), default=1)
    shared_bytes = sum(round_up(size, widest) for size, _ in shared)
    return Binary("spv", content, shared_bytes, workgroup, features=tuple(sorted(features)))


def listing(content: bytes) -> str:
    """One line for each instruction, with its operands as plain numbers."""
    lines = (" ".join([f"Op{Op(op).name}", *map(str, rest)]) for op, rest in instructions(content))
    return "\n".join(lines) + "\n"
