"""Functions: a model's own, and those by which ONNX defines operators that have no lowering."""

from __future__ import annotations

from collections.abc import Sequence
from functools import cache
from typing import Any

import onnx

from tilefit.frontends.onnx.parser import all_nodes
from tilefit.frontends.onnx.table import LOWERINGS, TYPE_CODES, domain_name, table_name
from tilefit.frontends.onnx.values import Plain
from tilefit.ir.graph import Tensor
from tilefit.ops.builder import fail
from tilefit.wording import reason

_DOMAINS_WITH_BODIES = ("", "ai.onnx.preview")


def unknown_attributes(function: onnx.FunctionProto, call: onnx.NodeProto) -> list[str]:
    """Those of the call that the function neither declares nor refers to."""
    known = {*function.attribute, *(item.name for item in function.attribute_proto)}
    strays = [x.name for x in call.attribute if x.name not in known and x.name[:2] != "__"]
    used = (x.ref_attr_name for node in all_nodes(function.node) for x in node.attribute)
    return strays and sorted(set(strays).difference(used))


@cache
def expanded_operators() -> frozenset[str]:
    """The operators that run as ONNX's function bodies."""
    return frozenset(
        table_name(schema.domain, schema.name)
        for schema in onnx.defs.get_all_schemas()
        if schema.domain in _DOMAINS_WITH_BODIES
        and (schema.has_function or schema.has_context_dependent_function)  # type: ignore[attr-defined]
    ).difference(LOWERINGS)


def _type(operand: Plain) -> bytes:
    if not isinstance(operand, Tensor):
        return b""
    shape = [n if isinstance(n, int) else None for n in operand.shape]
    return onnx.helper.make_tensor_type_proto(TYPE_CODES[operand.dtype], shape).SerializeToString()


def _nearest(versions: Sequence[int], opset: int) -> int:
    return max((version for version in versions if version <= opset), default=min(versions))


def standard_body(
    node: onnx.NodeProto, operands: Sequence[Plain], opset: int
) -> onnx.FunctionProto:
    schema: Any = onnx.defs.get_schema(node.op_type, opset, domain_name(node.domain))
    try:
        if versions := schema.context_dependent_function_opset_versions:
            content = schema.get_context_dependent_function_with_opset_version(
                _nearest(versions, opset), node.SerializeToString(), list(map(_type, operands))
            )
        elif versions := schema.function_opset_versions:
            content = schema.get_function_with_opset_version(_nearest(versions, opset))
        else:
            fail(f"it is not supported in opset {opset}; onnx.version_converter can update it")
    except (RuntimeError, ValueError, onnx.shape_inference.InferenceError) as error:
        fail(reason(error))
    body = onnx.FunctionProto.FromString(content)
    if not body.node:
        fail("ONNX does not define it for these inputs and attributes")
    defaults = (attribute.default_value for attribute in schema.attributes.values())
    body.attribute_proto.extend(value for value in defaults if value.name)
    return body
