"""Checks a node against ONNX's definition of its operator, so that lowerings need not."""

from __future__ import annotations

import re
from collections.abc import Sequence
from functools import cache
from typing import Any

import onnx

from tilefit.frontends.onnx.table import TYPE_CODES, domain_name
from tilefit.frontends.onnx.values import Plain
from tilefit.ir.graph import Tensor
from tilefit.ops.builder import refuse
from tilefit.wording import reason

# Operators that ONNX Runtime runs below the opset from which ONNX's checker takes them.
_CHECKED_FROM = {"LayerNormalization": 17, "GroupNormalization": 21}


@cache
def _checker_context(domain: str, opset: int) -> Any:
    context = onnx.checker.C.CheckerContext()
    context.ir_version, context.opset_imports = onnx.IR_VERSION, {domain: opset}
    return context


@cache
def _input_types(domain: str, op_type: str, opset: int) -> list[tuple[str | None, set[str]]]:
    """Each input's shared type variable, and its types. An optional counts as its value."""
    return [
        (
            formal.type_str if formal.is_homogeneous else None,
            {re.sub(r"^optional\((.*)\)$", r"\1", text) for text in formal.types},
        )
        for formal in onnx.defs.get_schema(op_type, opset, domain).inputs
    ]


def _alone(node: onnx.NodeProto) -> onnx.NodeProto:
    """Without the nodes of its subgraphs, which are checked when they are lowered."""
    copy = onnx.NodeProto(op_type=node.op_type, input=node.input, output=node.output)
    copy.name, copy.domain = node.name, domain_name(node.domain)
    for attribute in node.attribute:
        if attribute.HasField("g") and attribute.type == onnx.AttributeProto.GRAPH:
            attribute = onnx.helper.make_attribute(attribute.name, onnx.GraphProto(name="body"))
        copy.attribute.append(attribute)
    return copy


def check_schema(node: onnx.NodeProto, operands: Sequence[Plain], opset: int) -> None:
    domain = domain_name(node.domain)
    if node.op_type == "Constant":  # the checker would copy its data
        return
    if not onnx.defs.has(node.op_type, domain):
        return
    # ONNX Runtime's own LayerNormalization lets the scale's type differ from the input's.
    may_mix = node.op_type == "LayerNormalization" and opset < _CHECKED_FROM[node.op_type]
    opset = max(opset, _CHECKED_FROM.get(node.op_type, 0))
    try:
        onnx.checker.check_node(_alone(node), _checker_context(domain, opset))
    except onnx.checker.ValidationError as error:
        refuse(reason(error))
    except (UnicodeDecodeError, ValueError):
        refuse("a name is damaged")
    formals = _input_types(domain, node.op_type, opset)
    bound: dict[str, Tensor] = {}
    for position, operand in enumerate(operands):
        if operand is not None:
            variable, allowed = formals[min(position, len(formals) - 1)]
            name = onnx.TensorProto.DataType.Name(TYPE_CODES.get(operand.dtype, 0)).lower()
            if not isinstance(operand, Tensor):
                if f"seq(tensor({name}))" not in allowed:
                    refuse(f"input {position} cannot be a sequence of {operand.dtype}")
            elif f"tensor({name})" not in allowed:
                refuse(f"input {position} cannot be {operand} in opset {opset}")
            elif may_mix and position == 0:
                continue
            elif variable and bound.setdefault(variable, operand).dtype is not operand.dtype:
                refuse(f"the element types of {bound[variable]} and {operand} differ")
