"""Reads an ONNX model's metadata, and its inputs and outputs as it declares them."""

from __future__ import annotations

import onnx

from tilefit.frontends.onnx.types import as_text
from tilefit.ir.description import Declared, Description

_ELEMENTS = {code: name.lower() for name, code in onnx.TensorProto.DataType.items()}


def _type(proto: onnx.TypeProto) -> str:
    match proto.WhichOneof("value"):
        case "tensor_type":
            return f"tensor({_ELEMENTS.get(proto.tensor_type.elem_type)})"
        case "sequence_type":
            return f"seq({_type(proto.sequence_type.elem_type)})"
        case "optional_type":
            return f"optional({_type(proto.optional_type.elem_type)})"
        case kind:
            return (kind or "").removesuffix("_type")


def _extent(dim: onnx.TensorShapeProto.Dimension) -> int | str | None:
    is_fixed = dim.HasField("dim_value") and dim.dim_value >= 0
    return dim.dim_value if is_fixed else as_text(dim.dim_param) or None


def _declared(value: onnx.ValueInfoProto) -> Declared:
    is_optional = value.type.HasField("optional_type")
    tensor = (value.type.optional_type.elem_type if is_optional else value.type).tensor_type
    extents = tuple(map(_extent, tensor.shape.dim)) if tensor.HasField("shape") else None
    return Declared(as_text(value.name), _type(value.type), extents)


def describe(model: onnx.ModelProto) -> Description:
    graph = model.graph
    defaults = {x.name for x in graph.initializer}
    defaults.update(x.values.name for x in graph.sparse_initializer)
    # Before version 4 every initializer had to be listed as an input.
    overridable = defaults if model.ir_version >= 4 else ()
    return Description(
        {as_text(entry.key): as_text(entry.value) for entry in model.metadata_props},
        as_text(model.producer_name),
        as_text(model.domain),
        model.model_version if model.HasField("model_version") else None,
        as_text(model.doc_string),
        as_text(graph.name),
        as_text(graph.doc_string),
        tuple(_declared(x) for x in graph.input if x.name not in defaults),
        tuple(map(_declared, graph.output)),
        tuple(_declared(x) for x in graph.input if x.name in overridable),
    )
