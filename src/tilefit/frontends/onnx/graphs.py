"""Lowers the nodes of a graph: through the table, or by inlining a function."""

from __future__ import annotations

from collections import ChainMap
from collections.abc import (
    Callable,
    Collection,
    Hashable,
    Iterable,
    Mapping,
    MutableMapping,
    Sequence,
)
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import onnx

from tilefit.errors import Location, working_on
from tilefit.frontends.known_values import KnownValues
from tilefit.frontends.onnx.forks import Walk
from tilefit.frontends.onnx.functions import (
    bound_nodes,
    function_key,
    standard_body,
    unknown_attributes,
)
from tilefit.frontends.onnx.order import in_order_of_use
from tilefit.frontends.onnx.reader import Source
from tilefit.frontends.onnx.schema import check_schema
from tilefit.frontends.onnx.table import (
    LOWERINGS,
    Node,
    Subgraph,
    domain_name,
    lower,
    table_name,
)
from tilefit.frontends.onnx.values import Either, ForkError, Plain, Value, decided
from tilefit.ir.graph import Tensor, constant
from tilefit.ir.limits import MOST_NESTING
from tilefit.ops.builder import builder, refuse
from tilefit.wording import quote

_MOST_COMPARED_ELEMENTS = 16
_DRAWING = ("Random", "Bernoulli", "Multinomial", "Dropout")
_PLAIN_ATTRIBUTES = {
    getattr(onnx.AttributeProto, kind + plural)
    for kind in ("INT", "FLOAT", "STRING")
    for plural in ("", "S")
}


def label(node: onnx.NodeProto) -> str:
    return node.name or next(iter(node.output), "")


def opsets(imports: Iterable[onnx.OperatorSetIdProto]) -> dict[str, int]:
    return {domain_name(entry.domain): entry.version for entry in imports}


def _identity(proto: onnx.NodeProto, operands: Sequence[Value]) -> Hashable | None:
    """What decides a node's results. Exporters repeat nodes, and the copies must share extents."""

    def operand(x: Value) -> Hashable:
        if not isinstance(x, Tensor):
            return x
        if proto.op_type == "Shape":
            return x.shape
        is_small = x.data is not None and x.data.size <= _MOST_COMPARED_ELEMENTS
        return (x.dtype, x.shape, x.data.tobytes()) if x.data is not None and is_small else x

    is_plain = all(item.type in _PLAIN_ATTRIBUTES for item in proto.attribute)
    if not is_plain or proto.op_type.startswith(_DRAWING):
        return None
    attributes = (item.SerializeToString() for item in proto.attribute)
    return tuple(attributes), tuple(map(operand, operands)), tuple(map(bool, proto.output))


@dataclass(frozen=True)
class Scope:
    source: Source
    known: KnownValues
    opsets: Mapping[str, int]
    functions: Mapping[tuple[str, str, str], onnx.FunctionProto] = field(default_factory=dict)
    values: MutableMapping[str, Value] = field(default_factory=dict)
    depth: int = 0
    is_users: bool = True  # false in ONNX's own function bodies, whose nodes no message names
    can_fork: bool = True  # as in `Node`
    watch: Callable[[str, Value], None] | None = None  # is told each value that the user names

    def value(self, name: str) -> Value:
        if name not in self.values:
            refuse(f"nothing defines {quote(name)} before it is used")
        return self.values[name]

    def run(self, nodes: Iterable[onnx.NodeProto], wanted: Collection[str] | None = None) -> None:
        """Defines the names that are `wanted`, or else all."""
        outer, listed = builder().location, list(in_order_of_use(nodes))
        try:
            Walk(listed, wanted or [name for node in listed for name in node.output]).run(self)
        finally:
            builder().location = outer

    def step(self, proto: onnx.NodeProto) -> ForkError | None:
        """Lowers a node, or says what must be decided first."""
        if self.is_users:
            builder().location = Location(self.source.name, proto.op_type, label(proto))
        operands = [self.value(name) if name else None for name in proto.input]
        with working_on((builder().location,)):
            builder().count_op()
            try:
                self.define(zip(proto.output, self._apply(proto, operands), strict=False))
            except ForkError as fork:
                return fork
        return None

    def define(self, values: Iterable[tuple[str, Value]]) -> None:
        for name, value in values:
            self.values[name] = value
            if self.watch and self.is_users:
                self.watch(name, value)

    def _apply(self, proto: onnx.NodeProto, given: list[Value]) -> Sequence[Value]:
        key = function_key(proto.domain, proto.op_type, proto.overload)
        if key in self.functions:
            return self.call(self.functions[key], proto, given)
        if key[:2] == ("", "Identity") and len(given) == 1 and isinstance(given[0], Either):
            return given
        operands = list(map(decided, given))
        name, opset = table_name(proto.domain, proto.op_type), self.opsets.get(key[0])
        if opset is None:
            refuse(f"the model imports no opset for {quote(key[0] or 'ai.onnx')}")
        check_schema(proto, operands, opset)
        identity, lowered = _identity(proto, operands), builder().lowered
        if identity is None:
            return self._lower(name, proto, operands, opset)
        if (name, opset, identity) not in lowered:
            lowered[name, opset, identity] = self._lower(name, proto, operands, opset)
        return lowered[name, opset, identity]

    def _lower(
        self, name: str, proto: onnx.NodeProto, operands: list[Plain], opset: int
    ) -> Sequence[Value]:
        if name not in LOWERINGS:
            return self.expand(proto, operands, opset)
        attributes = {item.name: self._attribute(item) for item in proto.attribute}
        wanted = max((n + 1 for n, output in enumerate(proto.output) if output), default=0)
        return lower(name, Node(opset, operands, attributes, wanted, self.known, self.can_fork))

    def expand(self, proto: onnx.NodeProto, operands: Sequence[Plain], opset: int) -> list[Value]:
        """Inline the function by which ONNX defines the operator."""
        body = standard_body(proto, operands, opset)
        return replace(self, is_users=False, functions={}).call(body, proto, operands)

    def call(
        self, function: onnx.FunctionProto, proto: onnx.NodeProto, operands: Sequence[Value]
    ) -> list[Value]:
        if self.depth >= MOST_NESTING:
            refuse(f"functions call themselves, or are nested more than {MOST_NESTING} deep")
        if len(operands) > len(function.input) or len(proto.output) > len(function.output):
            refuse("it has more inputs or outputs than its function")
        values: dict[str, Value] = dict.fromkeys(function.input)
        values.update(zip(function.input, operands, strict=False))
        versions = {**self.opsets, **opsets(function.opset_import)}
        inner = replace(self, opsets=versions, values=values, depth=self.depth + 1)
        inner.run(bound_nodes(function, proto), function.output)
        if self.is_users and (strays := unknown_attributes(function, proto)):
            refuse(f"its function has no attribute {quote(strays[0])}")
        outputs = zip(function.output, proto.output, strict=False)
        return [inner.value(name) if wanted else None for name, wanted in outputs]

    def _subgraph(
        self, graph: onnx.GraphProto, constants: Mapping[str, Value], *arguments: Value
    ) -> list[Value]:
        names = [value.name for value in graph.input]
        if len(arguments) > len(names) or not set(names[len(arguments) :]) <= set(constants):
            refuse(f"its graph takes {len(names)} inputs, not {len(arguments)}")
        inner = replace(self, values=ChainMap({**constants}, self.values))
        inner.define(zip(names, arguments, strict=False))
        inner.run(graph.node, [value.name for value in graph.output])
        return [inner.value(value.name) for value in graph.output]

    def _attribute(self, attribute: onnx.AttributeProto) -> Any:
        match attribute.type:
            case onnx.AttributeProto.TENSOR:
                return self.source.array(attribute.t)
            case onnx.AttributeProto.SPARSE_TENSOR:
                return self.source.dense(attribute.sparse_tensor)
            case onnx.AttributeProto.GRAPH:
                arrays = self.source.initializers(attribute.g)
                constants = {name: constant(array) for name, array in arrays.items()}
                ranks = [len(value.type.tensor_type.shape.dim) for value in attribute.g.input]
                return Subgraph(partial(self._subgraph, attribute.g, constants), ranks)
        if attribute.ref_attr_name:
            refuse(f"`{attribute.name}` refers to an attribute, outside any function")
        value = onnx.helper.get_attribute_value(attribute)
        return value.decode(errors="replace") if isinstance(value, bytes) else value
