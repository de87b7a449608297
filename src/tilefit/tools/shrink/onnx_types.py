"""The types of an ONNX model's values. Our importer knows more of them than ONNX's inference."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field

import onnx

from tilefit.errors import Error, Location
from tilefit.frontends.boundary import make_inputs
from tilefit.frontends.known_values import KnownValues
from tilefit.frontends.onnx.graphs import Scope
from tilefit.frontends.onnx.importer import declare
from tilefit.frontends.onnx.reader import Source
from tilefit.frontends.onnx.values import Value
from tilefit.frontends.options import ImportOptions
from tilefit.ir.graph import Tensor, constant
from tilefit.ops.builder import GraphBuilder
from tilefit.tools.shrink.constants import is_list_of_sizes
from tilefit.tools.shrink.onnx_writer import Parts, write_nodes
from tilefit.tools.shrink.outline import Names, Op


@dataclass
class Found:
    imported: set[str] = field(default_factory=set)  # whether or not they are tensors
    sizes: set[str] = field(default_factory=set)


def find_types(source: Source, parts: Parts, inputs: dict[str, Tensor], names: Names) -> Found:
    """Fills `parts.types`."""
    found = Found()
    parts.types |= inputs | {name: constant(array) for name, array in parts.arrays.items()}

    def watch(name: str, value: Value) -> None:
        found.imported.add(name)
        if isinstance(value, Tensor):
            parts.types[name] = value
            if is_list_of_sizes(value, known):
                found.sizes.add(name)

    with GraphBuilder(Location(source.name, "graph")) as builder:
        known = KnownValues(builder.producers)
        with suppress(Exception):  # the fault may be in the importer
            scope = Scope(source, known, parts.opsets, values={**parts.types}, watch=watch)
            scope.run(write_nodes(parts, parts.main, parts.nodes, names))
        scope = Scope(source, known, parts.opsets, values={**parts.types}, watch=watch)
        _import_the_rest(parts.main, parts, scope, found)
    return found


def _import_the_rest(block: Sequence[Op], parts: Parts, scope: Scope, found: Found) -> None:
    """One op at a time, for those past a fault or in a branch that is never taken."""

    def assume(name: str, like: Value) -> None:
        if name and name not in parts.types and isinstance(like, Tensor):
            parts.types[name] = scope.values[name] = Tensor(like.dtype, like.shape)

    for op in block:
        node = parts.nodes[op]
        if op not in parts.blocks and not found.imported.issuperset(op.results):
            with suppress(Exception):
                scope.run([node])
        for attribute in (each for each in node.attribute if each.HasField("g")):
            for position, value in enumerate(attribute.g.input):
                assume(value.name, _declared(value, scope.source))
                if node.op_type == "Loop" and position < len(node.input):
                    assume(value.name, parts.types.get(node.input[position]))
            _import_the_rest(parts.blocks[op][attribute.name], parts, scope, found)
            for name, value in zip(node.output, attribute.g.output, strict=False):
                assume(name, parts.types.get(value.name) if node.op_type == "If" else None)


def _declared(value: onnx.ValueInfoProto, source: Source) -> Tensor | None:
    with suppress(Error):
        return make_inputs([declare(value, source)], ImportOptions(), source.name)[value.name]
    return None
