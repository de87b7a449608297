"""The table of ONNX operators, and what their lowerings see. Nothing here is tied to protobuf."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

from tilefit.errors import Error
from tilefit.frontends.known_values import KnownValues
from tilefit.ir import dtypes as t
from tilefit.ir.dtypes import Array, DType
from tilefit.ir.graph import Tensor
from tilefit.ir.index import Index
from tilefit.ops.builder import fail

OLDEST_OPSET = 7

_TYPES = {1: t.F32, 2: t.U8, 3: t.I8, 4: t.U16, 5: t.I16, 6: t.I32, 7: t.I64, 9: t.BOOL}
_TYPES |= {10: t.F16, 11: t.F64, 12: t.U32, 13: t.U64, 16: t.BF16}
TYPE_CODES = {dtype: code for code, dtype in _TYPES.items()}


def element_type(code: int, subject: object) -> DType:
    if code not in _TYPES:
        from onnx import TensorProto

        known = code in TensorProto.DataType.values()
        name = TensorProto.DataType.Name(code).lower() if known else code
        raise Error(f"{subject}: element type {name} is not supported")
    return _TYPES[code]


@dataclass(frozen=True)
class Node:
    """One use of an operator. A missing optional input is None."""

    opset: int
    inputs: Sequence[Tensor | None]
    attributes: dict[str, Any]
    output_count: int
    known: KnownValues

    def __getitem__(self, position: int) -> Tensor:
        return self.optional(position) or fail(f"input {position} is missing")

    def optional(self, position: int) -> Tensor | None:
        return self.inputs[position] if position < len(self.inputs) else None

    @property
    def operands(self) -> list[Tensor]:
        return [self[position] for position in range(len(self.inputs))]

    def get(self, name: str, default: Any = None) -> Any:
        return self.attributes.get(name, default)

    def array(self, position: int, name: str) -> Array:
        array = self.known.array(self[position])
        if array is None:
            fail(f"`{name}` must be a constant")
        return array

    def extents(self, position: int, name: str) -> list[Index] | None:
        """Integers that old opsets give as attribute `name`, and new ones as an input."""
        if self.optional(position) is None:
            given = self.get(name)
            return None if given is None else list(given)
        values = self.known.integers(self[position])
        if values is None:
            fail(f"`{name}` depends on input data; only constants and shapes are supported there")
        return values

    def numbers(self, position: int, name: str) -> list[int] | None:
        """As `extents`, where a symbol will not do."""
        if self.optional(position) is None:
            return self.extents(position, name)  # type: ignore[return-value]
        values = self.extents(position, name) or []
        numbers = [value for value in values if isinstance(value, int)]
        if len(numbers) < len(values):
            fail(f"`{name}` depends on a dynamic extent; fix that with --shape")
        return numbers


Lowering = Callable[[Node], Tensor | Sequence[Tensor]]
L = TypeVar("L", bound=Lowering)

LOWERINGS: dict[str, Lowering] = {}


def lowers(*op_types: str) -> Callable[[L], L]:
    def register(lowering: L) -> L:
        LOWERINGS.update(dict.fromkeys(op_types, lowering))
        return lowering

    return register
