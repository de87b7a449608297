"""Turns an ONNX model into a function of ours, or says at once all that it lacks."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial

import onnx

import tilefit.frontends.onnx.lowerings  # noqa: F401  (fills the table)
from tilefit.errors import Error, Location, working_on
from tilefit.frontends.boundary import (
    DeclaredInput,
    check_inlined_size,
    check_state_names,
    demoted,
    make_inputs,
    state_pairs,
    unsupported_error,
)
from tilefit.frontends.known_values import KnownValues
from tilefit.frontends.onnx.channel_blocks import with_block_sizes
from tilefit.frontends.onnx.functions import all_nodes, expanded_operators, function_key
from tilefit.frontends.onnx.graphs import Scope, label, opsets
from tilefit.frontends.onnx.packing import padded, ranks_of
from tilefit.frontends.onnx.reader import Source
from tilefit.frontends.onnx.readings import cautious_reading, settled_reading
from tilefit.frontends.onnx.table import LOWERINGS, OLDEST_OPSET, element_type, table_name
from tilefit.frontends.onnx.values import TensorList, of_ranks
from tilefit.frontends.options import ImportOptions
from tilefit.ir.control import RANK_OF, UNUSUAL, Unit
from tilefit.ir.dtypes import F32, F64
from tilefit.ir.evaluation import estimate
from tilefit.ir.graph import Tensor
from tilefit.ir.limits import MOST_BYTES_TWICE, MOST_NESTED_GRAPHS, MOST_NODES_TWICE, check_shape
from tilefit.ir.program import Signature
from tilefit.ops.builder import GraphBuilder, fail
from tilefit.ops.elementwise import convert, full
from tilefit.ops.flow.sequences import Ragged
from tilefit.runtime.initializers import DEFAULTS, OVERRIDING
from tilefit.wording import quote

_ONLY_TENSORS = "only tensors can be a model's inputs and outputs"
_MOST_NODES_FOR_INTEGERS = 32  # they are mostly shapes, and a chain of unknown ones compiles slowly
_MOST_OVERRIDABLE_BYTES = 1 << 20  # more are weights, and not worth compiling a second time


def import_model(source: Source, options: ImportOptions) -> Unit:
    model, graph = source.model, source.model.graph
    if not model.HasField("graph") or not graph.output:
        raise Error(f"{source.name}: the file is cut short, or is neither ONNX nor MLIR text")
    functions = {function_key(f.domain, f.name, f.overload): f for f in model.functions}
    _check_structure(source, functions)
    source = with_block_sizes(source)
    model, graph = source.model, source.model.graph
    nodes = _reachable_nodes(graph, functions)
    if any(isinstance(name, bytes) for name in _names(graph, nodes)):  # protobuf's bad UTF-8
        raise Error(f"{source.name}: the file is damaged: a name in it is not text")
    _refuse_unsupported(source, nodes)
    _check_opset(source, nodes)
    constants = source.constants()
    for name, tensor in constants.items():
        with working_on([Location(source.name, "tensor", name)]):
            check_shape(tensor.shape)
    # Before version 4 every initializer had to be listed as an input, so that says nothing.
    listed = [x.name for x in graph.input if x.name in constants]
    optional = [name for name in listed if model.ir_version >= 4 or name in options.shapes]
    unit, names = Unit([], []), list(dict.fromkeys(["main", graph.name or "main"]))
    add = partial(_add_function, unit, source, functions, constants, options)
    has_guessed = add(names, ())
    if optional:
        overridable: Collection[str] = [name for name in optional if name in options.shapes]
        if overridable:
            add([OVERRIDING], overridable)
        else:
            for names in _overridable(
                {name: constants[name] for name in optional}, unit, len(nodes)
            ):
                with suppress(Error):  # some operators need constants
                    add([OVERRIDING], names)
                    overridable = names
                    break
        with GraphBuilder(Location(source.name, "graph")) as builder:
            nothing = full([0], 0, F32)
            defaults = {
                name: constants[name] if name in overridable else nothing for name in optional
            }
            builder.finish([DEFAULTS], {}, demoted(defaults, options), unit)
    weights = sum(estimate(x.bytes) for x in constants.values())
    size = len(nodes) + len(graph.input) - len(listed)
    if has_guessed and size <= MOST_NODES_TWICE and weights <= MOST_BYTES_TWICE:
        with suppress(Error):  # the model may make sense only as it was guessed
            add([UNUSUAL], ())
    return unit


def _overridable(optional: Mapping[str, Tensor], unit: Unit, node_count: int) -> list[list[str]]:
    """Which initializers a call may give if the user names none, the best choice first."""
    if sum(estimate(x.bytes) for x in optional.values()) > _MOST_OVERRIDABLE_BYTES:
        return []
    main = Signature.of(unit.functions[0], unit.state)
    has_f64 = any(port.dtype is F64 for port in (*main.inputs, *main.outputs))  # not all GPUs do
    every = [name for name, x in optional.items() if has_f64 or x.dtype is not F64]
    floats = [name for name in every if optional[name].dtype.is_float]
    choices = [every, floats] if node_count <= _MOST_NODES_FOR_INTEGERS else [floats]
    return list(filter(None, choices))


def _add_function(
    unit: Unit,
    source: Source,
    functions: Mapping[tuple[str, str, str], onnx.FunctionProto],
    constants: Mapping[str, Tensor],
    options: ImportOptions,
    names: list[str],
    overridden: Collection[str],
) -> bool:
    """Tells whether the function refuses calls that the model could serve."""
    model, graph = source.model, source.model.graph
    fixed = {x.name for x in graph.input if x.name in constants and x.name not in overridden}
    declared = [
        _declare_like(value, constants.get(value.name), source)
        for value in graph.input
        if value.name not in fixed
    ]
    shapes = {name: shape for name, shape in options.shapes.items() if name not in fixed}
    inputs = make_inputs(declared, replace(options, shapes=shapes), source.name)
    check_state_names(inputs, options, source.name)
    state = state_pairs(inputs, {x.name: None for x in graph.output}, options, source.name)

    def read(builder: GraphBuilder, inputs: Mapping[str, Tensor]) -> dict[str, Tensor]:
        builder.ordered_sums, builder.for_cpu = options.ordered_sums, options.for_cpu
        scope = Scope(source, KnownValues(builder.producers), opsets(model.opset_import), functions)
        scope.values.update(constants)
        scope.values.update({x.name: convert(inputs[x.name], x.dtype) for x in declared})
        scope.run(graph.node, [value.name for value in graph.output])
        for name, result in state.items():
            own = range(inputs[name].rank, inputs[name].rank + 1)
            message = f"the result for state {quote(name)} has another rank"
            scope.values[result] = of_ranks(scope.value(result), own, message)
        outputs: dict[str, Tensor] = {}
        ranks: dict[str, Tensor] = {}
        for value in graph.output:
            name = value.name
            while name in outputs:  # it is listed twice
                name += "'"
            outputs[name], *rank = _output(value.name, scope)
            ranks.update(zip([RANK_OF + name], rank, strict=False))
        return demoted(outputs, options) | ranks

    reading = cautious_reading if names == [UNUSUAL] else settled_reading
    builder, given, outputs = reading(Location(source.name, "graph"), inputs, read)
    with builder:
        builder.finish(names, given, outputs, unit, state=state)
    return builder.has_guessed


def _declare_like(
    value: onnx.ValueInfoProto, default: Tensor | None, source: Source
) -> DeclaredInput:
    """What an input does not declare is as in its initializer."""
    if default is None:
        return declare(value, source)
    extents = declare(value, source).extents if value.type.tensor_type.elem_type else None
    own = list(map(estimate, default.shape))
    return DeclaredInput(value.name, default.dtype, own if extents is None else extents)


def _output(name: str, scope: Scope) -> Sequence[Tensor]:
    """A second tensor tells its rank, if that varies."""
    value = scope.value(name)
    if not (ranks := ranks_of(value)):
        kind = "a sequence" if isinstance(value, TensorList | Ragged) else "an empty optional"
        fail(f"output {quote(name)} is {kind}; {_ONLY_TENSORS}")
    return [value] if isinstance(value, Tensor) else padded(value)[: 1 + (len(ranks) > 1)]


def _check_structure(
    source: Source, functions: Mapping[tuple[str, str, str], onnx.FunctionProto]
) -> None:
    graph = source.model.graph
    level = [*graph.node, *(node for function in functions.values() for node in function.node)]
    for _ in range(MOST_NESTED_GRAPHS + 1):
        graphs = (x.g for node in level for x in node.attribute if x.HasField("g"))
        level = [node for inner in graphs for node in inner.node]
    if level:
        raise Error(f"{source.name}: graphs are nested more than {MOST_NESTED_GRAPHS} deep")

    bodies: dict[tuple[str, ...], Iterable[onnx.NodeProto]] = {(): graph.node}
    bodies |= {key: function.node for key, function in functions.items()}

    def callees(key: tuple[str, ...]) -> Iterator[tuple[str, ...] | None]:
        for node in all_nodes(bodies[key]):
            called = function_key(node.domain, node.op_type, node.overload)
            yield called if called in functions else None

    with working_on([Location(source.name, "graph")]):
        check_inlined_size(next(iter(bodies)), callees)


def _reachable_nodes(
    graph: onnx.GraphProto, functions: Mapping[tuple[str, str, str], onnx.FunctionProto]
) -> list[onnx.NodeProto]:
    """Those of the graph and of the functions that it calls, without the calls themselves."""
    nodes, uncalled, operators = list(all_nodes(graph.node)), dict(functions), []
    for node in nodes:
        key = function_key(node.domain, node.op_type, node.overload)
        if key in uncalled:
            nodes += all_nodes(uncalled.pop(key).node)
        elif key not in functions:
            operators.append(node)
    return operators


def _names(graph: onnx.GraphProto, nodes: list[onnx.NodeProto]) -> Iterator[object]:
    yield graph.name
    for value in (*graph.input, *graph.output):
        yield from (value.name, *(dim.dim_param for dim in value.type.tensor_type.shape.dim))
    for node in nodes:
        yield from (node.op_type, node.domain, *(attribute.name for attribute in node.attribute))


def _check_opset(source: Source, nodes: list[onnx.NodeProto]) -> None:
    if not source.model.opset_import:
        raise Error(f"{source.name}: the model names no opset; the file may be cut short")
    newest = onnx.defs.onnx_opset_version()
    opset, ops = opsets(source.model.opset_import).get("", newest), {n.op_type for n in nodes}
    if opset > newest or (opset < OLDEST_OPSET and not all(_is_unchanged(op, opset) for op in ops)):
        problem = f"opset {opset} is not supported, only {OLDEST_OPSET} to {newest}"
        raise Error(f"{source.name}: {problem}; onnx.version_converter can convert the model")


def _is_unchanged(op_type: str, opset: int) -> bool:
    """Whether the operator in an older opset is already that of the oldest one we support."""
    defined = onnx.defs.has(op_type, OLDEST_OPSET)
    return defined and onnx.defs.get_schema(op_type, OLDEST_OPSET).since_version <= opset


def _refuse_unsupported(source: Source, nodes: list[onnx.NodeProto]) -> None:
    uses = []
    for node in nodes:
        op = table_name(node.domain, node.op_type)
        if op not in LOWERINGS and op not in expanded_operators():
            uses.append((op, quote(label(node))))
    if uses:
        raise unsupported_error(source.name, uses)


def declare(value: onnx.ValueInfoProto, source: Source) -> DeclaredInput:
    subject = f"{source.name}: input {quote(value.name)}"
    if not value.type.HasField("tensor_type"):
        kind = (value.type.WhichOneof("value") or "missing").removesuffix("_type")
        raise Error(f"{subject} has {kind.replace('_', ' ')} type; {_ONLY_TENSORS}")
    tensor = value.type.tensor_type
    extents = [
        dim.dim_value if dim.HasField("dim_value") and dim.dim_value >= 0 else dim.dim_param or None
        for dim in tensor.shape.dim
    ]
    extents = [None if extent in ("?", "-1") else extent for extent in extents]
    dtype = element_type(tensor.elem_type, subject)
    return DeclaredInput(value.name, dtype, extents if tensor.HasField("shape") else None)
