"""Writes the op tree as an ONNX graph. Nothing reaches it but what is copied here by name."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import onnx
from onnx import AttributeProto, helper, numpy_helper

from tilefit.frontends.onnx.parser import is_initializer, nodes_of
from tilefit.frontends.onnx.types import write_type
from tilefit.frontends.tree import Elements, Operation, Region
from tilefit.ir.dtypes import Array

# Gives the elements to write in place of a tensor attribute's own.
Substitute = Callable[[Elements], Array]


def write_graph(region: Region, substitute: Substitute) -> onnx.GraphProto:
    graph, end = onnx.GraphProto(name=region.name), region.operations[-1]
    for name, type_ in region.arguments:
        graph.input.add(name=name, type=write_type(type_))
    for operation in filter(is_initializer, region.operations):
        array = substitute(operation.attributes["value"])
        graph.initializer.append(numpy_helper.from_array(array, operation.results[0]))
    graph.node.extend(_node(operation, substitute) for operation in nodes_of(region))
    for name, type_ in zip(end.operands, end.types, strict=True):
        graph.output.add(name=name, type=write_type(type_))
    return graph


def _node(op: Operation, substitute: Substitute) -> onnx.NodeProto:
    form = op.form or onnx.NodeProto(op_type=op.name)
    node = helper.make_node(form.op_type, op.operands, op.results, form.name)
    if form.domain:
        node.domain = form.domain
    kinds = {attribute.name: attribute.type for attribute in form.attribute}
    for name, value in op.attributes.items():
        node.attribute.append(_attribute(name, value, kinds.get(name), substitute))
    for region in op.regions:
        node.attribute.append(helper.make_attribute(region.name, write_graph(region, substitute)))
    return node


def _attribute(name: str, value: Any, kind: Any, substitute: Substitute) -> AttributeProto:
    if isinstance(value, Elements):
        return helper.make_attribute(name, numpy_helper.from_array(substitute(value)))
    items = value if isinstance(value, list) else [value]
    if items and all(isinstance(x, int | float | bytes | onnx.TypeProto) for x in items):
        return helper.make_attribute(name, value)
    return AttributeProto(name=name, type=kind)  # an empty list, or one of tensors or graphs
