"""A cut of an ONNX model, as a file."""

from __future__ import annotations

import math
from collections.abc import Collection, Iterator, Sequence
from contextlib import suppress
from copy import deepcopy
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper

from tilefit.frontends.onnx.table import TYPE_CODES
from tilefit.ir.dtypes import F32, Array, DType
from tilefit.ir.graph import Tensor
from tilefit.tools.shrink import constants
from tilefit.tools.shrink.outline import Cut, Names, Op

_OPSET_OF_SLICE_INPUTS = 10
_LEAST_IR_VERSION = 4  # before it, each initializer had to be an input too


@dataclass
class Parts:
    """What a model is taken apart into."""

    opsets: dict[str, int]
    ir_version: int
    main: list[Op] = field(default_factory=list)
    nodes: dict[Op, onnx.NodeProto] = field(default_factory=dict)  # their graphs hold no nodes
    blocks: dict[Op, dict[str, list[Op]]] = field(default_factory=dict)  # by attribute
    arrays: dict[str, Array] = field(default_factory=dict)
    from_nodes: set[str] = field(default_factory=set)  # the arrays that were no initializers
    types: dict[str, Tensor] = field(default_factory=dict)


def write_nodes(
    parts: Parts, block: Sequence[Op], kept: Collection[Op], names: Names
) -> list[onnx.NodeProto]:
    nodes = []
    for op in block:
        blocks = parts.blocks.get(op, {})
        inside = {name: write_nodes(parts, ops, kept, names) for name, ops in blocks.items()}
        if op not in kept:
            nodes += [node for each in inside.values() for node in each]
            continue
        nodes.append(deepcopy(parts.nodes[op]))
        for attribute in (each for each in nodes[-1].attribute if each.name in inside):
            graph = attribute.g
            graph.node.extend(inside[attribute.name])
            own = {name for node in graph.node for name in node.output}
            for output in (output for output in graph.output if output.name not in own):
                outer, output.name = output.name, names.fresh(output.name)
                graph.node.append(helper.make_node("Identity", [outer], [output.name]))
    return nodes


def write_model(parts: Parts, cut: Cut, names: Names) -> bytes:
    names = deepcopy(names)
    graph = onnx.GraphProto(name="reproducer")
    graph.input.extend(_typed(name, parts) for name in cut.inputs)
    for name in cut.literals:
        _add_constant(graph, name, parts.arrays[name], parts, names)
    for name in cut.made_up:
        _add_made_up(graph, name, parts, names)
    graph.node.extend(write_nodes(parts, parts.main, set(cut.ops), names))
    graph.output.extend(_typed(name, parts) for name in cut.results)
    used = {"", *(parts.nodes[op].domain for op in cut.ops)}
    versions = {"": onnx.defs.onnx_opset_version()} | parts.opsets
    imports = [helper.make_opsetid(*item) for item in versions.items() if item[0] in used]
    version = max(parts.ir_version, _LEAST_IR_VERSION)
    model = helper.make_model(graph, opset_imports=imports, ir_version=version)
    if not all(name in parts.types for name in cut.results):
        _infer_outputs(model)
    if not model.graph.output:  # a model needs one, and no op gives a tensor
        name = names.fresh("nothing")
        model.graph.initializer.append(numpy_helper.from_array(np.zeros((), np.float32), name))
        model.graph.output.append(helper.make_tensor_value_info(name, TYPE_CODES[F32], ()))
    return bytes(model.SerializeToString())


def _typed(name: str, parts: Parts) -> onnx.ValueInfoProto:
    if name not in parts.types:
        return onnx.ValueInfoProto(name=name)
    tensor = parts.types[name]
    shape = [extent if isinstance(extent, int) else str(extent) for extent in tensor.shape]
    return helper.make_tensor_value_info(name, TYPE_CODES[tensor.dtype], shape)


def _infer_outputs(model: onnx.ModelProto) -> None:
    """For the results of the op whose import fails. Those that are no tensors cannot stay."""
    with suppress(onnx.shape_inference.InferenceError):
        outputs = onnx.shape_inference.infer_shapes(model).graph.output
        del model.graph.output[:]
        kinds = (None, "tensor_type")
        model.graph.output.extend(x for x in outputs if x.type.WhichOneof("value") in kinds)


def _add_constant(
    graph: onnx.GraphProto, name: str, array: Array, parts: Parts, names: Names
) -> None:
    if array.size > constants.MOST_LISTED:  # then it is one number throughout
        value, shape = np.asarray(array.flat[0]), np.array(array.shape, np.int64)
        graph.node.append(
            helper.make_node("Expand", [*_listed(graph, names, value, shape)], [name])
        )
    elif name in parts.from_nodes:
        value_proto = numpy_helper.from_array(array)
        graph.node.append(helper.make_node("Constant", [], [name], value=value_proto))
    else:
        graph.initializer.append(numpy_helper.from_array(array, name))


def _listed(graph: onnx.GraphProto, names: Names, *arrays: Array) -> Iterator[str]:
    for array in arrays:
        graph.initializer.append(numpy_helper.from_array(array, names.fresh("operand")))
        yield graph.initializer[-1].name


def _add_made_up(graph: onnx.GraphProto, name: str, parts: Parts, names: Names) -> None:
    dtype, shape = parts.types[name].dtype, [int(str(n)) for n in parts.types[name].shape]
    if math.prod(shape) <= constants.MOST_LISTED:
        _add_constant(graph, name, constants.made_up(shape, dtype), parts, names)
        return
    steps = list(_formula(dtype, shape, parts.opsets.get("", _OPSET_OF_SLICE_INPUTS)))
    previous: list[str] = []
    for number, (op_type, operands, attributes) in enumerate(steps, 1):
        result = name if number == len(steps) else names.fresh(f"{name}.{op_type.lower()}")
        inputs = [*previous, *_listed(graph, names, *operands)]
        graph.node.append(helper.make_node(op_type, inputs, [result], **attributes))
        previous = [result]


def _formula(
    dtype: DType, shape: list[int], opset: int
) -> Iterator[tuple[str, list[Array], dict[str, Any]]]:
    """One period of elements, repeated and cut to size. Each op takes the result of the last."""
    count, period = math.prod(shape), constants.period(dtype)
    levels = constants.made_up([period], dtype).astype(np.float32)
    yield "Tile", [levels, np.array([-(-count // period)], np.int64)], {}
    if opset >= _OPSET_OF_SLICE_INPUTS:
        yield "Slice", [np.array([0], np.int64), np.array([count], np.int64)], {}
    else:
        yield "Slice", [], {"starts": [0], "ends": [count]}
    yield "Reshape", [np.array(shape, np.int64)], {}
    if dtype is not F32:
        yield "Cast", [], {"to": TYPE_CODES[dtype]}
