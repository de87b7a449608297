"""The outline of an ONNX model. Only what is copied here field by field can reach a reproducer."""

from __future__ import annotations

from collections import ChainMap, defaultdict
from collections.abc import Iterable, MutableMapping

import numpy as np
import onnx
from onnx import helper, numpy_helper

from tilefit.errors import Location
from tilefit.frontends.boundary import make_inputs, state_pairs
from tilefit.frontends.onnx.functions import bound_nodes, function_key
from tilefit.frontends.onnx.graphs import label, opsets
from tilefit.frontends.onnx.importer import declare
from tilefit.frontends.onnx.order import in_order_of_use
from tilefit.frontends.onnx.reader import Source
from tilefit.frontends.onnx.table import element_type
from tilefit.frontends.options import ImportOptions
from tilefit.ir.dtypes import Array
from tilefit.ir.graph import Tensor, constant
from tilefit.tools.shrink import constants
from tilefit.tools.shrink.onnx_types import find_types
from tilefit.tools.shrink.onnx_writer import Parts, write_model
from tilefit.tools.shrink.outline import Cut, Names, Op, Outline

_Renaming = MutableMapping[str, str]
_LISTED_VALUES = {"value_float": "f4", "value_floats": "f4", "value_int": "i8", "value_ints": "i8"}


class OnnxOutline(Outline):
    """Functions are inlined, and the constants of all graphs are gathered in one place."""

    suffix = ".onnx"

    def __init__(self, source: Source, options: ImportOptions) -> None:
        super().__init__()
        model, graph = source.model, source.model.graph
        self._source, self._names = source, Names()
        self._functions = {function_key(f.domain, f.name, f.overload): f for f in model.functions}
        self._parts = Parts(opsets(model.opset_import), model.ir_version)
        names = self._constants(source.initializers())
        declared = [declare(value, source) for value in graph.input if value.name not in names]
        names |= {item.name: self._names.fresh(item.name) for item in declared}
        self._read(graph.node, names, None, self._parts.main)
        self.outputs = {names.get(value.name, "") for value in graph.output}
        given, results = [x.name for x in declared], [x.name for x in graph.output]
        pairs = state_pairs(given, results, options, source.name)
        self.pairs = {names[old]: names.get(new, "") for old, new in pairs.items()}
        self._sort_constants()
        inputs = make_inputs(declared, options, source.name)
        self._sort_values({x.name: Tensor(x.dtype, inputs[x.name].shape) for x in declared})

    def write(self, cut: Cut) -> bytes:
        return write_model(self._parts, cut, self._names)

    def _constants(self, arrays: dict[str, Array]) -> dict[str, str]:
        names = {name: self._names.fresh(name) for name in arrays}
        self._parts.arrays |= {names[name]: array for name, array in arrays.items()}
        return names

    def _read(
        self, nodes: Iterable[onnx.NodeProto], names: _Renaming, parent: Op | None, block: list[Op]
    ) -> None:
        for node in in_order_of_use(nodes):
            operands = [name and names.get(name, name) for name in node.input]
            key = function_key(node.domain, node.op_type, node.overload)
            if function := self._functions.get(key):
                inner = dict.fromkeys(function.input, "")
                inner.update(zip(function.input, operands, strict=False))
                self._parts.opsets = opsets(function.opset_import) | self._parts.opsets
                self._read(bound_nodes(function, node), inner, parent, block)
                names.update(
                    zip(node.output, map(inner.__getitem__, function.output), strict=False)
                )
            elif key[:2] == ("", "Constant"):
                names.update(self._constants({node.output[0]: self._value(node.attribute[0])}))
                self._parts.from_nodes.add(names[node.output[0]])
            else:
                block.append(self._read_op(node, operands, names, parent))

    def _value(self, attribute: onnx.AttributeProto) -> Array:
        if attribute.name in _LISTED_VALUES:
            return np.asarray(helper.get_attribute_value(attribute), _LISTED_VALUES[attribute.name])
        if attribute.type == onnx.AttributeProto.SPARSE_TENSOR:
            return self._source.dense(attribute.sparse_tensor)
        return self._source.array(attribute.t)

    def _read_op(
        self, node: onnx.NodeProto, operands: list[str], names: _Renaming, parent: Op | None
    ) -> Op:
        op = Op([Location(self._source.name, node.op_type, label(node))], parent)
        self.ops.append(op)
        outputs = [name and self._names.fresh(name) for name in node.output]
        op.uses, op.results = list(filter(None, operands)), list(filter(None, outputs))
        copy = helper.make_node(
            node.op_type, operands, outputs, node.name, domain=node.domain or None
        )
        for attribute in node.attribute:
            if attribute.type == onnx.AttributeProto.GRAPH:
                graph = self._read_graph(attribute, ChainMap({}, names), op)
                copy.attribute.append(helper.make_attribute(attribute.name, graph))
            else:
                copy.attribute.append(self._attribute(attribute))
        self._parts.nodes[op] = copy
        names.update(zip(node.output, outputs, strict=True))
        return op

    def _read_graph(
        self, attribute: onnx.AttributeProto, names: _Renaming, op: Op
    ) -> onnx.GraphProto:
        """Returns the graph's signature."""
        graph, signature = attribute.g, onnx.GraphProto(name=attribute.name)
        own = self._constants(self._source.initializers(graph))
        names.update(own)
        for value in (value for value in graph.input if value.name not in own):
            names[value.name] = self._names.fresh(value.name)
            signature.input.add(name=names[value.name], type=value.type)
        block = self._parts.blocks.setdefault(op, {}).setdefault(attribute.name, [])
        self._read(graph.node, names, op, block)
        for value in graph.output:
            signature.output.add(name=names.get(value.name, value.name), type=value.type)
        op.arguments += [value.name for value in signature.input]
        op.uses += [value.name for value in signature.output]
        return signature

    def _attribute(self, attribute: onnx.AttributeProto) -> onnx.AttributeProto:
        if attribute.type == onnx.AttributeProto.TENSOR:
            array, dtype = self._value(attribute), element_type(attribute.t.data_type, "a tensor")
            if not constants.is_literal(array, dtype, ()):
                array = constants.made_up(array.shape, dtype)
            return helper.make_attribute(attribute.name, numpy_helper.from_array(array))
        copy = onnx.AttributeProto(name=attribute.name, type=attribute.type)
        for field, value in attribute.ListFields():
            if field.name in ("i", "f", "s"):
                setattr(copy, field.name, value)
            elif field.name in ("ints", "floats", "strings"):
                is_learnt = attribute.name == "weights"
                getattr(copy, field.name).extend([1] * len(value) if is_learnt else value)
            elif field.name == "tp":
                copy.tp.CopyFrom(value)
        return copy

    def _sort_constants(self) -> None:
        uses = defaultdict[str, list[constants.Use]](list)
        for node in self._parts.nodes.values():
            for position, name in enumerate(node.input):
                uses[name].append((node.op_type, position))
        for name, array in self._parts.arrays.items():
            is_literal = constants.is_literal(array, constant(array).dtype, uses[name])
            (self.literals if is_literal else self.weights).add(name)

    def _sort_values(self, inputs: dict[str, Tensor]) -> None:
        found = find_types(self._source, self._parts, inputs, self._names)
        types, seen = self._parts.types, found.imported
        self.passable = set(types) - found.sizes.difference(*(op.arguments for op in self.ops))
        self.static = {n for n, x in types.items() if all(isinstance(e, int) for e in x.shape)}
        for op in self.ops:
            self.returnable.update(n for n in op.results if n in types or n not in seen)
            is_minor = seen.issuperset(op.results) and self.passable.isdisjoint(op.results)
            op.is_helper = is_minor and self.outputs.isdisjoint(op.results)
