"""An ONNX model as sheets: its graph, each subgraph and each function."""

from __future__ import annotations

import multiprocessing
import re
from collections.abc import Iterable, Mapping, Sequence
from concurrent.futures import ProcessPoolExecutor
from contextlib import suppress

import onnx

from tilefit.errors import Error
from tilefit.frontends.onnx import importer  # noqa: F401  (fills the table)
from tilefit.frontends.onnx.functions import expanded_operators, function_key
from tilefit.frontends.onnx.order import in_order_of_use
from tilefit.frontends.onnx.reader import Source
from tilefit.frontends.onnx.table import LOWERINGS, element_type, table_name
from tilefit.tools.report.drawing import Box, Kind, Pen, Sheet, Value

_VIEWS = {"Expand", "Flatten", "Identity", "Reshape", "Slice", "Squeeze", "Transpose", "Unsqueeze"}
_MOST_SHAPE_BYTES = 512  # a constant that is no larger may decide a shape
_MOST_SHOWN = 200


def _text(name: str | bytes) -> str:
    """Protobuf gives bytes where a name is not UTF-8."""
    return name.decode(errors="replace") if isinstance(name, bytes) else name


def _tensor_type(extents: Iterable[object], code: int) -> str:
    try:
        element = str(element_type(code, ""))
    except Error:
        element = "string" if code == onnx.TensorProto.STRING else "?"
    return "x".join([*map(str, extents), element])


def _extent(dim: onnx.TensorShapeProto.Dimension) -> object:
    name = _text(dim.dim_param)
    if dim.HasField("dim_value") and dim.dim_value >= 0:
        return dim.dim_value
    return f"({name})" if name and not re.fullmatch(r"unk__\d+", name) else "?"


def _type(proto: onnx.TypeProto) -> str:
    if not proto.HasField("tensor_type"):
        return (proto.WhichOneof("value") or "").removesuffix("_type")
    tensor = proto.tensor_type
    extents = map(_extent, tensor.shape.dim) if tensor.HasField("shape") else ["*"]
    return _tensor_type(extents, tensor.elem_type)


def _attribute(attribute: onnx.AttributeProto) -> str:
    if attribute.ref_attr_name:
        return f"the call's {_text(attribute.ref_attr_name)}"
    if attribute.HasField("t"):
        return _tensor_type(attribute.t.dims, attribute.t.data_type)
    if attribute.HasField("f") or attribute.HasField("i"):
        return f"{attribute.f:g}" if attribute.HasField("f") else str(attribute.i)
    floats = (f"{number:g}" for number in attribute.floats[:_MOST_SHOWN])
    strings = map(_text, [attribute.s] if attribute.s else attribute.strings[:_MOST_SHOWN])
    text = ", ".join([*map(str, attribute.ints[:_MOST_SHOWN]), *floats, *strings])
    return text[:_MOST_SHOWN] + "…" * (len(text) > _MOST_SHOWN)


def _with_types(source: Source, shapes: Mapping[str, Sequence[int]]) -> onnx.ModelProto:
    model = source.model
    for tensor, raw in zip(model.graph.initializer, source.raw_data, strict=False):
        if raw is not None and len(raw) <= _MOST_SHAPE_BYTES:
            tensor.raw_data = bytes(raw)
    named: dict[str, int] = {}
    for value in (value for value in model.graph.input if value.name in shapes):
        tensor_type, extents = value.type.tensor_type, shapes[value.name]
        named |= {d.dim_param: n for d, n in zip(tensor_type.shape.dim, extents, strict=False)}
        tensor_type.shape.ClearField("dim")
        for extent in extents:
            tensor_type.shape.dim.add(dim_value=extent)
    for value in (*model.graph.input, *model.graph.output, *model.graph.value_info):
        for dim in value.type.tensor_type.shape.dim:
            if dim.dim_param and dim.dim_param in named:
                dim.dim_value = named[dim.dim_param]
    # ONNX's inference may raise anything on a malformed model, or crash. Types are not worth that.
    with suppress(Exception), ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as pool:
        return pool.submit(onnx.shape_inference.infer_shapes, model, data_prop=True).result()
    return model


class _Drawer:
    def __init__(self, model: onnx.ModelProto) -> None:
        self.sheets: list[Sheet] = []
        main = Pen(self.sheets, "main")
        pens = [Pen(self.sheets, _text(function.name)) for function in model.functions]
        self._functions = {
            function_key(function.domain, function.name, function.overload): pen.number
            for function, pen in zip(model.functions, pens, strict=True)
        }
        self._graph(main, model.graph)
        for function, pen in zip(model.functions, pens, strict=True):
            self._body(pen, function.input, function.node, function.output, function.value_info)

    def _graph(self, pen: Pen, graph: onnx.GraphProto) -> None:
        constants = [(x, x.dims) for x in graph.initializer]
        for tensor, dims in (*constants, *((x.values, x.dims) for x in graph.sparse_initializer)):
            type_ = _tensor_type(dims, tensor.data_type)
            pen.values[tensor.name] = Value(None, type_, _text(tensor.name))
        inputs = [value.name for value in graph.input if value.name not in pen.values]
        outputs = [value.name for value in graph.output]
        declared = (*graph.output, *graph.value_info, *graph.input)
        self._body(pen, inputs, graph.node, outputs, declared)

    def _body(
        self,
        pen: Pen,
        inputs: Iterable[str],
        nodes: Iterable[onnx.NodeProto],
        outputs: Iterable[str],
        declared: Iterable[onnx.ValueInfoProto],
    ) -> None:
        types = {value.name: text for value in declared if (text := _type(value.type))}
        for name in inputs:
            pen.input(name, _text(name), types.get(name, ""))
        for node in in_order_of_use(nodes):
            box = None if node.op_type == "Constant" else self._node(pen, node)
            for name in filter(None, node.output):
                pen.values[name] = Value(box, types.get(name, ""), _text(name))
        for name in outputs:
            pen.result(name, _text(name))

    def _node(self, pen: Pen, node: onnx.NodeProto) -> int:
        op = table_name(_text(node.domain), _text(node.op_type))
        bodies = [attribute for attribute in node.attribute if attribute.HasField("g")]
        called = self._functions.get(function_key(node.domain, node.op_type, node.overload))
        kind: Kind = "control" if bodies or called else "view" if op in _VIEWS else "op"
        box = Box(kind, op, _text(node.name))
        box.facts = [(_text(x.name), _attribute(x)) for x in node.attribute if not x.HasField("g")]
        if called:
            box.opens.append(called)
        elif op not in LOWERINGS and op not in expanded_operators():
            box.marks.append(("unsupported", "tilefit cannot lower this op."))
        number = pen.add(box, node.input)
        for attribute in bodies:
            inner = pen.inside(number, f"{op}: {_text(attribute.name)}")
            self._graph(inner, attribute.g)
            inner.close()
        return number


def onnx_sheets(source: Source, shapes: Mapping[str, Sequence[int]]) -> list[Sheet]:
    return _Drawer(_with_types(source, shapes)).sheets
