"""Reproducers of ONNX models, as ONNX files. Functions are inlined."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper

from tilefit.errors import Error, Location
from tilefit.frontends.boundary import make_inputs
from tilefit.frontends.known_values import KnownValues
from tilefit.frontends.onnx.graphs import GraphScope, opsets
from tilefit.frontends.onnx.importer import OnnxModel, declare
from tilefit.frontends.onnx.parser import initializer, is_initializer, nodes_of
from tilefit.frontends.onnx.table import TYPE_CODES
from tilefit.frontends.onnx.values import Value
from tilefit.frontends.onnx.writer import write_graph
from tilefit.frontends.options import ImportOptions
from tilefit.frontends.tree import ArrayElements, Elements, Operation, Region, TensorType
from tilefit.ir.dtypes import BY_NAME, BY_NUMPY_NAME, F32, Array, DType
from tilefit.ir.graph import Tensor, constant
from tilefit.ops.builder import GraphBuilder
from tilefit.tools.shrink import constants
from tilefit.tools.shrink.format import Format, Inference, Names, ValueType

_OPSET_OF_SLICE_INPUTS = 10
_LEAST_IR_VERSION = 4  # before it, each initializer had to be an input too

_Step = tuple[str, list[Array], dict[str, Any]]  # an op, its constant operands and its attributes


class OnnxFormat(Format):
    suffix = ".onnx"
    infers_results = inlines = True

    def __init__(self, model: OnnxModel) -> None:
        self._model, proto = model, model.source.model
        imports = [entry for function in proto.functions for entry in function.opset_import]
        imports += proto.opset_import
        self._opsets = {"": onnx.defs.onnx_opset_version()} | opsets(imports)

    def inlined(self, call: Operation) -> Region:
        parser = self._model.parser
        return parser.inlined(parser.functions[call.symbol], call.form)

    def infer(
        self,
        operations: list[Operation],
        weights: Mapping[str, Operation],
        shapes: Mapping[str, Sequence[int]],
    ) -> Inference:
        """Our importer knows more types than ONNX's inference does."""
        (graph,), file = operations[0].regions, self._model.name
        declared = [declare(name, type_, file) for name, type_ in graph.arguments]
        inputs = make_inputs(declared, ImportOptions(shapes), file)
        values = {name: constants.value_of(op) for name, op in weights.items()}
        tensors = inputs | {name: constant(x.array()) for name, x in values.items() if x}
        found, sizes = Inference(), set[str]()

        def watch(name: str, value: Value) -> None:
            found.imported.add(name)
            if isinstance(value, Tensor) and name not in weights:
                tensors[name] = value
                if constants.is_list_of_sizes(value, known):
                    sizes.add(name)

        with GraphBuilder(Location(file, "graph")) as builder:
            known = KnownValues(builder.producers)
            scope = GraphScope(self._model.parser, known, self._opsets, watch=watch)
            with suppress(Exception):
                replace(scope, values={**tensors}).run(nodes_of(graph))
            _import_the_rest(graph, replace(scope, values={**tensors}), tensors, found.imported)
        sizes -= {name for op in graph.walk() for body in op.regions for name, _ in body.arguments}
        for name, tensor in tensors.items():
            extents = [n if isinstance(n, int) else str(n) for n in tensor.shape]
            is_static = all(isinstance(n, int) for n in extents)
            type_ = TensorType(extents, tensor.dtype.name)
            found.types[name] = ValueType(type_, is_static, is_passable=name not in sizes)
        return found

    def is_literal(self, array: Array, type_: str, uses: Sequence[constants.Use]) -> bool:
        return constants.is_literal(array, uses)

    def constant(
        self, name: str, type_: str, array: Array | None, original: Operation | None, names: Names
    ) -> list[Operation]:
        assert isinstance(type_, TensorType)
        dtype, shape = BY_NAME[type_.element], np.array(type_.extents, np.int64)
        if math.prod(shape) <= constants.MOST_LISTED:
            elements = _StandIn(constants.made_up(list(shape), dtype) if array is None else array)
            if original and not is_initializer(original):
                return [Operation("Constant", [], [name], attributes={"value": elements})]
            return [initializer(name, elements)]
        if array is None:
            return _chain(name, _formula(dtype, shape, self._opsets[""]), names)
        # A literal that is this large is one number throughout.
        return _chain(name, [("Expand", [np.asarray(array.flat[0]), shape], {})], names)

    def write(self, operations: list[Operation], names: Names) -> bytes:
        (main,) = operations[0].regions
        graph = replace(main, operations=[_saved(op, names) for op in main.operations])
        domains = {"", *(op.form.domain for op in graph.walk() if op.form)}
        model = helper.make_model(
            write_graph(replace(graph, name="reproducer"), _substitute),
            opset_imports=[
                helper.make_opsetid(*x) for x in self._opsets.items() if x[0] in domains
            ],
            ir_version=max(self._model.source.model.ir_version, _LEAST_IR_VERSION),
        )
        if not all(graph.operations[-1].types):
            _infer_outputs(model)
        if not model.graph.output:  # a model needs one, and no op gives a tensor
            name = names.fresh("nothing")
            model.graph.initializer.append(numpy_helper.from_array(np.zeros((), np.float32), name))
            model.graph.output.append(helper.make_tensor_value_info(name, TYPE_CODES[F32], ()))
        return bytes(model.SerializeToString())


class _StandIn(ArrayElements):
    """Elements that may be saved."""


def _substitute(elements: Elements) -> Array:
    array = elements.array()
    if isinstance(elements, _StandIn) or constants.is_literal(array, ()):
        return array
    return constants.made_up(array.shape, BY_NUMPY_NAME[array.dtype.name])


def _saved(op: Operation, names: Names) -> Operation:
    """Without learnt attributes. ONNX wants each result of a subgraph defined in it."""
    regions = []
    for region in op.regions:
        *nodes, end = (_saved(inner, names) for inner in region.operations)
        own, outputs = {name for node in nodes for name in node.results}, []
        for name in end.operands:
            outputs.append(name if name in own else names.fresh(name))
            if name not in own:
                nodes.append(Operation("Identity", [name], outputs[-1:]))
        regions.append(replace(region, operations=[*nodes, replace(end, operands=outputs)]))
    attributes = dict(op.attributes)
    if isinstance(attributes.get("weights"), list):
        attributes["weights"] = [1.0] * len(attributes["weights"])
    return replace(op, regions=regions, attributes=attributes)


def _infer_outputs(model: onnx.ModelProto) -> None:
    """For the results of the op whose import fails. Those that are no tensors cannot stay."""
    with suppress(onnx.shape_inference.InferenceError):
        outputs = onnx.shape_inference.infer_shapes(model).graph.output
        del model.graph.output[:]
        kinds = (None, "tensor_type")
        model.graph.output.extend(x for x in outputs if x.type.WhichOneof("value") in kinds)


def _chain(name: str, steps: list[_Step], names: Names) -> list[Operation]:
    """Each op's first operand is the result of the op before it."""
    operations, previous = [], list[str]()
    for number, (op, arrays, attributes) in enumerate(steps, 1):
        operands = [names.fresh("operand") for _ in arrays]
        operations += [initializer(x, _StandIn(y)) for x, y in zip(operands, arrays, strict=True)]
        result = name if number == len(steps) else names.fresh(f"{name}.{op.lower()}")
        operations.append(Operation(op, [*previous, *operands], [result], attributes=attributes))
        previous = [result]
    return operations


def _formula(dtype: DType, shape: Array, opset: int) -> list[_Step]:
    """One period of elements, repeated and cut to size."""
    count, period = int(math.prod(shape)), constants.period(dtype)
    pattern = constants.made_up([period], dtype).astype(np.float32)
    steps: list[_Step] = [("Tile", [pattern, np.array([-(-count // period)], np.int64)], {})]
    if opset >= _OPSET_OF_SLICE_INPUTS:
        steps.append(("Slice", [np.array([0], np.int64), np.array([count], np.int64)], {}))
    else:
        steps.append(("Slice", [], {"starts": [0], "ends": [count]}))
    steps.append(("Reshape", [shape], {}))
    if dtype is not F32:
        steps.append(("Cast", [], {"to": TYPE_CODES[dtype]}))
    return steps


def _import_the_rest(
    graph: Region, scope: GraphScope, tensors: dict[str, Tensor], imported: set[str]
) -> None:
    """One op at a time, for those past a fault or in a branch that is never taken."""

    def assume(name: str, like: Tensor | None) -> None:
        if name and name not in tensors and like is not None:
            tensors[name] = scope.values[name] = Tensor(like.dtype, like.shape)

    for op in nodes_of(graph):
        if not op.regions and not imported.issuperset(op.results):
            with suppress(Exception):
                scope.run([op])
        for region in op.regions:
            for name, type_ in region.arguments:
                with suppress(Error):
                    assume(name, make_inputs([declare(name, type_, "")], ImportOptions(), "")[name])
            if op.name == "Loop":
                for (name, _), operand in zip(region.arguments, op.operands, strict=False):
                    assume(name, tensors.get(operand))
            _import_the_rest(region, scope, tensors, imported)
            if op.name == "If":
                for name, output in zip(op.results, region.outputs, strict=False):
                    assume(name, tensors.get(output))
