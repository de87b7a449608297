"""Checks a node against ONNX's definition of its operator, so that lowerings need not."""

from __future__ import annotations

from collections.abc import Sequence
from functools import cache
from typing import Any

import onnx

from tilefit.errors import reason
from tilefit.frontends.onnx.table import DEFAULT_DOMAINS, TYPE_CODES
from tilefit.ir.graph import Tensor
from tilefit.ops.builder import fail


@cache
def _checker_context(opset: int) -> Any:
    context = onnx.checker.C.CheckerContext()
    context.ir_version, context.opset_imports = onnx.IR_VERSION, {"": opset, "ai.onnx": opset}
    return context


@cache
def _input_types(op_type: str, opset: int) -> list[tuple[str, set[str]]]:
    schema = onnx.defs.get_schema(op_type, opset)
    return [(formal.type_str, set(formal.types)) for formal in schema.inputs]


def check_schema(node: onnx.NodeProto, operands: Sequence[Tensor | None], opset: int) -> None:
    if node.op_type == "Constant":  # the checker would copy its data
        return
    if node.domain not in DEFAULT_DOMAINS or not onnx.defs.has(node.op_type):
        return
    try:
        onnx.checker.check_node(node, _checker_context(opset))
    except onnx.checker.ValidationError as error:
        fail(reason(error))
    except UnicodeDecodeError:
        fail("a name is damaged")
    formals = _input_types(node.op_type, opset)
    bound: dict[str, Tensor] = {}
    for position, operand in enumerate(operands):
        if operand is not None:
            variable, allowed = formals[min(position, len(formals) - 1)]
            name = onnx.TensorProto.DataType.Name(TYPE_CODES.get(operand.dtype, 0)).lower()
            if f"tensor({name})" not in allowed:
                fail(f"input {position} cannot be {operand} in opset {opset}")
            if bound.setdefault(variable, operand).dtype is not operand.dtype:
                fail(f"the element types of {bound[variable]} and {operand} differ")
