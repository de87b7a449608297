"""ONNX's types, as the op tree has them and back."""

from __future__ import annotations

import onnx
from onnx import TensorProto, helper

from tilefit.frontends.onnx.table import TYPE_CODES
from tilefit.frontends.tree import TensorType

_NAMES = {code: name.lower() for name, code in TensorProto.DataType.items()}
_NAMES |= {code: dtype.name for dtype, code in TYPE_CODES.items()}
_CODES = {name: code for code, name in _NAMES.items()}


class ContainerType(str):
    """A sequence or an optional."""

    kind: str
    item: str

    def __new__(cls, kind: str, item: str) -> ContainerType:
        self = super().__new__(cls, f"{kind}<{item}>")
        self.kind, self.item = kind, item
        return self


def as_text(name: str | bytes) -> str:
    """Protobuf gives bytes where a name is not UTF-8."""
    return name if isinstance(name, str) else name.decode(errors="backslashreplace")


def element_name(code: int) -> str:
    return _NAMES.get(code) or str(code)


def element_code(type_: TensorType) -> int:
    return _CODES[type_.element] if type_.element in _CODES else int(type_.element)


def _extent(dim: onnx.TensorShapeProto.Dimension) -> int | str | None:
    if dim.HasField("dim_value") and dim.dim_value >= 0:
        return dim.dim_value
    return None if dim.dim_param in ("", "?", "-1") else as_text(dim.dim_param)


def read_type(proto: onnx.TypeProto) -> str:
    """A type of any other kind is just the name of that kind."""
    match proto.WhichOneof("value"):
        case "tensor_type":
            tensor = proto.tensor_type
            extents = map(_extent, tensor.shape.dim) if tensor.HasField("shape") else None
            return TensorType(extents, element_name(tensor.elem_type))
        case "sequence_type":
            return ContainerType("sequence", read_type(proto.sequence_type.elem_type))
        case "optional_type":
            return ContainerType("optional", read_type(proto.optional_type.elem_type))
        case kind:
            return (kind or "").removesuffix("_type").replace("_", " ")


def write_type(type_: str) -> onnx.TypeProto | None:
    if isinstance(type_, TensorType):
        return helper.make_tensor_type_proto(element_code(type_), type_.extents)
    if not isinstance(type_, ContainerType):
        return None
    item = write_type(type_.item) or onnx.TypeProto()
    if type_.kind == "sequence":
        return helper.make_sequence_type_proto(item)
    return helper.make_optional_type_proto(item)
