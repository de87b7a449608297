"""Turns ONNX's graphs and functions into the op tree.

An op is named as in the table of lowerings, and its `form` is its `NodeProto`. A graph attribute is
a region of that name. An initializer is a constant op without a form.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cache
from itertools import zip_longest
from typing import Any

import onnx
from onnx import AttributeProto

from tilefit.errors import Error, Location
from tilefit.frontends.onnx.reader import Source
from tilefit.frontends.onnx.table import table_name
from tilefit.frontends.onnx.types import as_text, element_name, read_type
from tilefit.frontends.tree import Elements, Operation, Region, Role, TensorType
from tilefit.ir.dtypes import Array
from tilefit.ir.limits import MOST_NESTED_GRAPHS

INITIALIZER = "initializer"

_VIEWS = "Expand Flatten Identity Reshape Slice Squeeze Transpose Unsqueeze"
_ROLES: dict[str, Role] = {"Constant": "constant", **dict.fromkeys(_VIEWS.split(), "view")}
_SINGLE = {AttributeProto.INT: "i", AttributeProto.FLOAT: "f", AttributeProto.STRING: "s"}
_LISTS = {
    AttributeProto.INTS: "ints",
    AttributeProto.FLOATS: "floats",
    AttributeProto.STRINGS: "strings",
}


@dataclass(frozen=True)
class Reference:
    """In a function, an attribute that takes the value of one of the call's."""

    name: str

    def __str__(self) -> str:
        return f"the call's {self.name}"


class Stored(Elements):
    """`raw` is the tensor's data, if that was taken out of it."""

    __slots__ = ("raw", "source", "tensor")

    def __init__(
        self,
        source: Source,
        tensor: onnx.TensorProto | onnx.SparseTensorProto,
        raw: memoryview | None = None,
    ) -> None:
        self.source, self.tensor, self.raw = source, tensor, raw

    @property
    def type(self) -> TensorType:
        tensor = self.tensor
        values = tensor if isinstance(tensor, onnx.TensorProto) else tensor.values
        return TensorType(tensor.dims, element_name(values.data_type))

    def array(self) -> Array:
        if isinstance(self.tensor, onnx.TensorProto):
            return self.source.array(self.tensor, self.raw)
        return self.source.dense(self.tensor)


def initializer(name: str, elements: Elements) -> Operation:
    return Operation(INITIALIZER, [], [name], attributes={"value": elements}, role="constant")


def is_initializer(operation: Operation) -> bool:
    return operation.role == "constant" and operation.name == INITIALIZER


def nodes_of(region: Region) -> list[Operation]:
    """Without the initializers and the terminator."""
    return [x for x in region.operations if x.role != "terminator" and not is_initializer(x)]


def function_symbol(domain: str, name: str, overload: str) -> str:
    return f"{table_name(domain, name)}:{overload}"


class Parser:
    """Ops get the types of their results only if `reads_types` is set."""

    def __init__(
        self,
        source: Source,
        functions: Iterable[onnx.FunctionProto] = (),
        *,
        reads_types: bool = False,
    ) -> None:
        self.source, self._reads_types = source, reads_types
        self.functions = {function_symbol(x.domain, x.name, x.overload): x for x in functions}
        self.is_damaged = False  # whether a name that the importer needs is not text
        self._text = cache(as_text)  # so that the uses of a name share one string

    def model(self) -> list[Operation]:
        """The graph, and then the functions."""
        graph, file = self.source.model.graph, self.source.name
        main = self._graph(graph, self._strict(graph.name), 0, self.source.raw_data)
        for value in (*graph.input, *graph.output):
            for name in (value.name, *(x.dim_param for x in value.type.tensor_type.shape.dim)):
                self._strict(name)
        operations = [Operation("function", regions=[main], role="entry", symbol="main")]
        for symbol, function in self.functions.items():
            body = self._function(function, function.node)
            operations.append(Operation("function", regions=[body], role="function", symbol=symbol))
        for operation in operations:
            operation.location = Location(file, "function", operation.symbol)
        self._text.cache_clear()
        return operations

    def inlined(self, function: onnx.FunctionProto, call: onnx.NodeProto) -> Region:
        """The function's body, with the call's attributes in place of references to them."""
        given = {item.name: item for item in (*function.attribute_proto, *call.attribute)}
        copy = onnx.GraphProto(node=function.node)
        for node in list(all_nodes(copy.node)):
            for position, attribute in reversed(list(enumerate(node.attribute))):
                name, reference = attribute.name, attribute.ref_attr_name
                if reference in given:
                    attribute.CopyFrom(given[reference])
                    attribute.name = name
                elif reference:
                    del node.attribute[position]
        return self._function(function, copy.node)

    def _strict(self, name: str | bytes) -> str:
        self.is_damaged |= isinstance(name, bytes)
        return self._text(name)

    def _names(self, names: Iterable[str | bytes]) -> list[str]:
        return [self._text(name) for name in names]

    def _types(self, values: Iterable[onnx.ValueInfoProto]) -> dict[str, str]:
        if not self._reads_types:
            return {}
        return {as_text(x.name): type_ for x in values if (type_ := read_type(x.type))}

    def _function(self, function: onnx.FunctionProto, nodes: Sequence[onnx.NodeProto]) -> Region:
        types = self._types(function.value_info)
        arguments = [(name, types.get(name, "")) for name in self._names(function.input)]
        end = Operation("", self._names(function.output), role="terminator")
        return Region(arguments, [*self._nodes(nodes, types, 0), end], as_text(function.name))

    def _graph(
        self, graph: onnx.GraphProto, name: str, depth: int, raw: Sequence[memoryview | None] = ()
    ) -> Region:
        if depth > MOST_NESTED_GRAPHS and graph.node:
            problem = f"graphs are nested more than {MOST_NESTED_GRAPHS} deep"
            raise Error(f"{self.source.name}: {problem}")
        operations = [
            initializer(self._text(tensor.name), Stored(self.source, tensor, data))
            for tensor, data in zip_longest(graph.initializer, raw)
        ]
        for sparse in graph.sparse_initializer:
            operations.append(initializer(as_text(sparse.values.name), Stored(self.source, sparse)))
        for operation in operations if self._reads_types else ():
            operation.types = [operation.attributes["value"].type]
        types = self._types((*graph.value_info, *graph.output) if self._reads_types else ())
        operations += self._nodes(graph.node, types, depth)
        end = Operation("", self._names(x.name for x in graph.output), role="terminator")
        end.types = [read_type(x.type) for x in graph.output]
        arguments = [(as_text(x.name), read_type(x.type)) for x in graph.input]
        return Region(arguments, [*operations, end], name)

    def _nodes(
        self, nodes: Iterable[onnx.NodeProto], types: dict[str, str], depth: int
    ) -> list[Operation]:
        operations = [self._node(node, depth) for node in nodes]
        for operation in operations if types else ():
            operation.types = [types.get(name, "") for name in operation.results]
        return _sorted(operations)

    def _node(self, node: onnx.NodeProto, depth: int) -> Operation:
        op_type, domain = self._strict(node.op_type), self._strict(node.domain)
        op = Operation(
            table_name(domain, op_type), self._names(node.input), self._names(node.output)
        )
        label = as_text(node.name) or next(iter(op.results), "")
        op.form, op.location = node, Location(self.source.name, op_type, label)
        op.role = _ROLES.get(op.name, "op")
        for attribute in node.attribute:
            name = self._strict(attribute.name)
            if attribute.type == AttributeProto.GRAPH and not attribute.ref_attr_name:
                op.regions = [*op.regions, self._graph(attribute.g, name, depth + 1)]
                op.role = "control"
            else:
                op.attributes[name] = self._attribute(attribute)
        symbol = self.functions and function_symbol(domain, op_type, node.overload)
        if symbol and symbol in self.functions:
            op.role, op.symbol = "call", symbol
        return op

    def _attribute(self, attribute: AttributeProto) -> Any:
        """Text stays bytes, and the rare kinds stay protobuf's messages."""
        kind = attribute.type
        if attribute.ref_attr_name:
            return Reference(as_text(attribute.ref_attr_name))
        if kind in _SINGLE:
            return getattr(attribute, _SINGLE[kind])
        if kind in _LISTS:
            return getattr(attribute, _LISTS[kind])[:]
        if kind == AttributeProto.TENSOR:
            return Stored(self.source, attribute.t)
        if kind == AttributeProto.SPARSE_TENSOR:
            return Stored(self.source, attribute.sparse_tensor)
        return onnx.helper.get_attribute_value(attribute)


def all_nodes(nodes: Iterable[onnx.NodeProto]) -> Iterator[onnx.NodeProto]:
    """With those of their subgraphs, for the rewrites that come before parsing."""
    for node in nodes:
        yield node
        for attribute in node.attribute:
            if attribute.HasField("g"):
                yield from all_nodes(attribute.g.node)


def _used(operation: Operation) -> list[str]:
    """The values from outside it."""
    if not operation.regions:
        return operation.operands
    inside = list(operation.walk())
    own = {name for each in inside for name in each.results}
    return [name for each in inside for name in each.operands if name not in own]


def _sorted(operations: list[Operation]) -> list[Operation]:
    """ONNX asks for nodes in topological order, but some converters append theirs at the end.

    Sorted nodes keep their order. In a cycle, one comes before its input, and fails there.
    """
    producers = {name: op for op in reversed(operations) for name in op.results if name}
    started, ordered = set[Operation](), []
    pending = [(operation, False) for operation in reversed(operations)]
    while pending:
        operation, is_ready = pending.pop()
        if is_ready:
            ordered.append(operation)
        elif operation not in started:
            started.add(operation)
            pending.append((operation, True))
            pending += [(producers[x], False) for x in _used(operation) if x in producers]
    return ordered
