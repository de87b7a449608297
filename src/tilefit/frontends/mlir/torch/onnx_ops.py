"""`torch.operator "onnx.X"`, through the same table as ONNX files."""

from __future__ import annotations

from typing import Any

import numpy as np
import onnx

import tilefit.frontends.onnx.lowerings  # noqa: F401  (fills the table)
from tilefit.frontends.mlir.syntax import Dense
from tilefit.frontends.mlir.table import Op, lowers
from tilefit.frontends.onnx.schema import check_schema
from tilefit.frontends.onnx.table import LOWERINGS, Node
from tilefit.ir.graph import Tensor

_PREFIX = "torch.onnx."


def _opset(op: Op) -> int:
    versions = (f.attributes.get("torch.onnx_meta.opset_version") for f in reversed(op.scope.calls))
    return min(next(filter(None, versions), 1 << 30), onnx.defs.onnx_opset_version())


def _value(op: Op, value: Any) -> Any:
    if isinstance(value, Dense):
        return op.array(value)
    return str(value) if isinstance(value, str) else value


def _proto(op_type: str, node: Node) -> onnx.NodeProto:
    """Just enough of the node to check against its schema."""
    inputs = [f"x{n}" if operand else "" for n, operand in enumerate(node.inputs)]
    proto = onnx.helper.make_node(op_type, inputs, [f"y{n}" for n in range(node.output_count)])
    for name, value in node.attributes.items():
        if isinstance(value, np.ndarray):
            value = onnx.numpy_helper.from_array(np.zeros(1, np.float32))
        kind = onnx.AttributeProto.INTS if isinstance(value, list) and not value else None
        proto.attribute.append(onnx.helper.make_attribute(name, value, attr_type=kind))
    return proto


@lowers(*(f"onnx.{name}" for name in LOWERINGS))
def operator(op: Op) -> tuple[Tensor, ...]:
    op_type = op.attribute("name").removeprefix("onnx.")
    given = {
        n.removeprefix(_PREFIX): v for n, v in op.syntax.attributes.items() if n.startswith(_PREFIX)
    }
    if op_type == "Constant" and isinstance(given.get("value"), Dense):
        return (op.tensor(given["value"]),)
    attributes = {name: _value(op, value) for name, value in given.items()}
    wanted = max((n + 1 for n, type_ in enumerate(op.result_types) if type_.is_tensor), default=0)
    node = Node(_opset(op), op.operands, attributes, wanted, op.scope.module.known)
    check_schema(_proto(op_type, node), node.inputs, node.opset)
    results = LOWERINGS[op_type](node)
    unwanted: list[Any] = [None] * (op.result_count - wanted)
    return (*([results] if isinstance(results, Tensor) else results)[:wanted], *unwanted)
