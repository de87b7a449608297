"""`torch.operator "onnx.X"`, through the same table as ONNX files."""

from __future__ import annotations

from functools import partial
from typing import Any

import numpy as np
import onnx

import tilefit.frontends.onnx.lowerings  # noqa: F401  (fills the table)
from tilefit.frontends.mlir.syntax import Dense
from tilefit.frontends.mlir.table import Op, lowers
from tilefit.frontends.onnx.functions import expanded_operators
from tilefit.frontends.onnx.graphs import Scope
from tilefit.frontends.onnx.reader import Source
from tilefit.frontends.onnx.schema import check_schema
from tilefit.frontends.onnx.table import LOWERINGS, Node, TensorList, Value, lower
from tilefit.ir.graph import Tensor
from tilefit.ops.builder import builder, fail
from tilefit.wording import quote

_PREFIX = "torch.onnx."
# The text has no domains. Where two have an operator, the default one's is meant.
_NAMES = {
    f"onnx.{name.rpartition('.')[2]}": name
    for name in sorted([*LOWERINGS, *expanded_operators()], key=len, reverse=True)
}
_REGIONS = {"If": ["else_branch", "then_branch"]}  # in the order of their names


def _opset(op: Op, domain: str) -> int:
    if domain:
        return 1
    versions = (f.attributes.get("torch.onnx_meta.opset_version") for f in reversed(op.scope.calls))
    version = next(filter(None, versions), 1 << 30)
    if not isinstance(version, int) or version < 0:
        fail(f"the function's opset, {quote(version)}, is not a version")
    return min(version, onnx.defs.onnx_opset_version())


def _value(op: Op, value: Any) -> Any:
    if isinstance(value, Dense):
        return op.array(value)
    return str(value) if isinstance(value, str) else value


def _region(op: Op, number: int, *arguments: Value) -> list[Value]:
    return op.run(number, arguments, is_certain=False)


def _proto(domain: str, op_type: str, node: Node) -> onnx.NodeProto:
    """Just enough of the node to check against its schema, or to find its function body."""
    inputs = [f"x{n}" if operand else "" for n, operand in enumerate(node.inputs)]
    for position, operand in enumerate(node.inputs):
        if not isinstance(operand, Tensor | TensorList | None):
            fail(f"input {position} is not a tensor")
    outputs = [f"y{n}" for n in range(node.output_count)]
    proto = onnx.helper.make_node(op_type, inputs, outputs, domain=domain)
    for name, value in node.attributes.items():
        if isinstance(value, np.ndarray):
            value = onnx.numpy_helper.from_array(np.zeros(1, np.float32))
        elif callable(value):
            value = onnx.GraphProto()
        kind = onnx.AttributeProto.INTS if isinstance(value, list) and not value else None
        try:
            proto.attribute.append(onnx.helper.make_attribute(name, value, attr_type=kind))
        except (ValueError, TypeError, OverflowError):
            fail(f"the attribute {quote(name)} has a value that ONNX cannot hold")
    return proto


@lowers(*_NAMES)
def operator(op: Op) -> tuple[Value, ...]:
    name = _NAMES[op.attribute("name")]
    domain, _, op_type = name.rpartition(".")
    given = {
        n.removeprefix(_PREFIX): v for n, v in op.syntax.attributes.items() if n.startswith(_PREFIX)
    }
    if op_type == "Constant" and isinstance(given.get("value"), Dense):
        return (op.tensor(given["value"]),)
    attributes = {name: _value(op, value) for name, value in given.items()}
    regions = _REGIONS.get(op_type, ["body"])[: len(op.syntax.regions)]
    attributes |= {name: partial(_region, op, number) for number, name in enumerate(regions)}
    types = enumerate(op.result_types, 1)
    wanted = max((n for n, type_ in types if type_.element != "!torch.none"), default=0)
    node = Node(_opset(op, domain), op.operands, attributes, wanted, op.scope.module.known)
    proto = _proto(domain, op_type, node)
    check_schema(proto, node.inputs, node.opset)
    if name in LOWERINGS:
        results = lower(name, node)
    elif op.syntax.regions:
        fail("it is not supported with regions")
    else:
        source = Source(onnx.ModelProto(), builder().location.file, None)
        results = Scope(source, node.known, {}).expand(proto, node.inputs, node.opset)
    return (*results[:wanted], *[None] * (op.result_count - wanted))
