"""Walks an ONNX graph, checks each node against its schema, and lowers it."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import onnx

import tilefit.frontends.onnx.lowerings  # noqa: F401  (fills the table)
from tilefit.errors import Error, Location, quote
from tilefit.frontends.boundary import DeclaredInput, demoted, make_inputs, unsupported_error
from tilefit.frontends.known_values import KnownValues
from tilefit.frontends.onnx.reader import Source
from tilefit.frontends.onnx.schema import check_schema
from tilefit.frontends.onnx.table import (
    DEFAULT_DOMAINS,
    LOWERINGS,
    OLDEST_OPSET,
    Node,
    element_type,
    table_name,
)
from tilefit.frontends.options import ImportOptions
from tilefit.ir.control import Unit
from tilefit.ir.graph import Tensor, constant
from tilefit.ops.builder import GraphBuilder, fail
from tilefit.ops.elementwise import convert


def import_model(source: Source, options: ImportOptions) -> Unit:
    model, graph = source.model, source.model.graph
    if not model.HasField("graph") or not graph.output:
        raise Error(f"{source.name}: the file is cut short, or is neither ONNX nor MLIR text")
    if any(isinstance(name, bytes) for name in _names(graph)):  # as protobuf gives bad UTF-8
        raise Error(f"{source.name}: the file is damaged: a name in it is not text")
    _refuse_unsupported(source)
    opset = _opset(source)
    values = {name: constant(array) for name, array in source.initializers().items()}
    declared = [_declare(value, source) for value in graph.input if value.name not in values]
    inputs = make_inputs(declared, options, source.name)

    def lookup(name: str) -> Tensor:
        return values.get(name) or fail(f"nothing defines {quote(name)} before it is used")

    with GraphBuilder(Location(source.name, "graph")) as builder:
        known = KnownValues(builder.producers)
        values |= {item.name: convert(inputs[item.name], item.dtype) for item in declared}
        for proto in graph.node:
            builder.location = Location(source.name, proto.op_type, _label(proto))
            operands = [lookup(name) if name else None for name in proto.input]
            check_schema(proto, operands, opset)
            attributes = {item.name: _attribute(item, source) for item in proto.attribute}
            wanted = max((n + 1 for n, name in enumerate(proto.output) if name), default=0)
            lowering = LOWERINGS[table_name(proto.domain, proto.op_type)]
            results = lowering(Node(opset, operands, attributes, wanted, known))
            results = [results] if isinstance(results, Tensor) else results
            if wanted > len(results):
                fail(f"output {len(results)} is not supported")
            values.update(zip(proto.output, results, strict=False))
        builder.location = Location(source.name, "graph")
        outputs = {value.name: lookup(value.name) for value in graph.output}
        if len(outputs) < len(graph.output):
            fail("an output is listed twice")
        unit, names = Unit([], []), list(dict.fromkeys(["main", graph.name or "main"]))
        builder.finish(names, inputs, demoted(outputs, options), unit)
        return unit


def _names(graph: onnx.GraphProto) -> Iterator[object]:
    yield graph.name
    for value in (*graph.input, *graph.output):
        yield from (value.name, *(dim.dim_param for dim in value.type.tensor_type.shape.dim))
    for node in _all_nodes(graph):
        yield from (node.op_type, node.domain, *(attribute.name for attribute in node.attribute))


def _label(node: onnx.NodeProto) -> str:
    return node.name or next(iter(node.output), "")


def _opset(source: Source) -> int:
    versions = [i.version for i in source.model.opset_import if i.domain in DEFAULT_DOMAINS]
    if not versions:
        raise Error(f"{source.name}: the model names no opset; the file may be cut short")
    newest = onnx.defs.onnx_opset_version()
    opset, ops = versions[0], {node.op_type for node in source.model.graph.node}
    if opset > newest or (opset < OLDEST_OPSET and not all(_is_unchanged(op, opset) for op in ops)):
        problem = f"opset {opset} is not supported, only {OLDEST_OPSET} to {newest}"
        raise Error(f"{source.name}: {problem}; onnx.version_converter can convert the model")
    return opset


def _is_unchanged(op_type: str, opset: int) -> bool:
    """Whether the operator in an older opset is already that of the oldest one we support."""
    defined = onnx.defs.has(op_type, OLDEST_OPSET)
    return defined and onnx.defs.get_schema(op_type, OLDEST_OPSET).since_version <= opset


def _all_nodes(graph: onnx.GraphProto) -> Iterator[onnx.NodeProto]:
    for node in graph.node:
        yield node
        for attribute in node.attribute:
            if attribute.type == onnx.AttributeProto.GRAPH:
                yield from _all_nodes(attribute.g)


def _refuse_unsupported(source: Source) -> None:
    uses = []
    for node in _all_nodes(source.model.graph):
        op = table_name(node.domain, node.op_type)
        if op not in LOWERINGS:
            uses.append((op, quote(_label(node))))
    if uses:
        raise unsupported_error(source.name, uses)


def _declare(value: onnx.ValueInfoProto, source: Source) -> DeclaredInput:
    subject = f"{source.name}: input {quote(value.name)}"
    if not value.type.HasField("tensor_type"):
        raise Error(f"{subject} is not a tensor")
    tensor = value.type.tensor_type
    extents = [
        dim.dim_value if dim.HasField("dim_value") and dim.dim_value >= 0 else dim.dim_param or None
        for dim in tensor.shape.dim
    ]
    extents = [None if extent in ("?", "-1") else extent for extent in extents]
    dtype = element_type(tensor.elem_type, subject)
    return DeclaredInput(value.name, dtype, extents if tensor.HasField("shape") else None)


def _attribute(attribute: onnx.AttributeProto, source: Source) -> Any:
    if attribute.type == onnx.AttributeProto.TENSOR:
        return source.array(attribute.t)
    value = onnx.helper.get_attribute_value(attribute)
    return value.decode(errors="replace") if isinstance(value, bytes) else value
