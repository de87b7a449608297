"""Rewrites a model so that its inputs and outputs are all tensors of known rank.

ONNX Runtime also takes sequences, optionals and tensors of any rank. For those there is a module
for each form that the calls have.
"""

from __future__ import annotations

from collections.abc import Mapping
from pathlib import Path

import onnx
import onnx.parser
from onnx import helper

from tilefit.files.reading import read_file
from tilefit.frontends.onnx import reader
from tilefit.onnxruntime.forms import Form, part_name

# Appends an item's elements to one vector, and its rank and extents to another.
_APPEND = """
append (int64 "{0} at", bool "{0} go", {1}[?] "{0} data", int64[?] "{0} shapes")
    => (bool "{0} on", {1}[?] "{0} more data", int64[?] "{0} more shapes") {{
    "{0} on" = Identity ("{0} go")
    "{0} item" = SequenceAt ("{0}", "{0} at")
    "{0} all" = Constant <value = int64[1] {{-1}}> ()
    "{0} flat" = Reshape ("{0} item", "{0} all")
    "{0} shape" = Shape ("{0} item")
    "{0} rank" = Shape ("{0} shape")
    "{0} more data" = Concat <axis = 0> ("{0} data", "{0} flat")
    "{0} more shapes" = Concat <axis = 0> ("{0} shapes", "{0} rank", "{0} shape")
}}"""


def read(source: Path | bytes) -> reader.Source:
    if isinstance(source, bytes):
        return reader.parse(memoryview(source), "<bytes>", None)
    return reader.parse(read_file(source, "the model"), str(source), source.parent)


def with_tensors(source: reader.Source, forms: Mapping[str, Form]) -> bytes:
    model = source.whole()
    graph, nodes = model.graph, list[onnx.NodeProto]()
    for value in [x for x in graph.input if x.name in forms]:
        graph.input.remove(value)
        _build(value.name, value.type, forms[value.name], graph, nodes)
    nodes += graph.node
    for number, value in enumerate(graph.output):
        if value.type.HasField("sequence_type"):
            nodes += _flatten(value, f"sequence of output {number}")
            data, shapes = nodes[-1].output
            value.CopyFrom(onnx.ValueInfoProto(name=data))
            graph.output.add(name=shapes)
    graph.ClearField("node")
    graph.node.extend(nodes)
    return reader.serialized(model)


def _build(
    name: str,
    type_: onnx.TypeProto,
    form: Form,
    graph: onnx.GraphProto,
    nodes: list[onnx.NodeProto],
) -> None:
    """Adds the inputs and the nodes that make a value."""
    optional, sequence = type_.optional_type.elem_type, type_.sequence_type.elem_type
    if form is None:
        nodes.append(helper.make_node("Optional", [], [name], type=optional))
    elif type_.HasField("optional_type"):
        _build(part_name(name, 0), optional, form, graph, nodes)
        nodes.append(helper.make_node("Optional", [part_name(name, 0)], [name]))
    elif isinstance(form, int):
        tensor = type_.tensor_type
        if not tensor.shape.dim:
            type_ = helper.make_tensor_type_proto(tensor.elem_type, [None] * form)
        graph.input.add(name=name, type=type_)
    elif items := [part_name(name, number) for number in range(len(form))]:
        for item, rank in zip(items, form, strict=True):
            _build(item, sequence, rank, graph, nodes)
        nodes.append(helper.make_node("SequenceConstruct", items, [name]))
    else:
        element = sequence.tensor_type.elem_type
        nodes.append(helper.make_node("SequenceEmpty", [], [name], dtype=element))


def _flatten(value: onnx.ValueInfoProto, name: str) -> list[onnx.NodeProto]:
    """The last node gives the items' elements, and their shapes."""
    element = value.type.sequence_type.elem_type.tensor_type.elem_type
    body = _APPEND.format(name, onnx.TensorProto.DataType.Name(element).lower())
    starts = {f"{name} no data": element, f"{name} no shapes": onnx.TensorProto.INT64}
    operands, results = [f"{name} length", "", *starts], [f"{name} all data", f"{name} all shapes"]
    return [
        helper.make_node("Identity", [value.name], [name]),
        helper.make_node("SequenceLength", [name], operands[:1]),
        *(
            helper.make_node("Constant", [], [start], value=helper.make_tensor("", code, [0], []))
            for start, code in starts.items()
        ),
        helper.make_node("Loop", operands, results, body=onnx.parser.parse_graph(body)),
    ]
