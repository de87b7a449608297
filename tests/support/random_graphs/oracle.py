"""Expected values, a node at a time, each from the most independent oracle that can give them."""

import warnings
from enum import IntEnum
from functools import lru_cache

import numpy as np
import onnx
import onnxruntime
from onnx import helper
from onnx.reference import ReferenceEvaluator

from support.models import interpret
from support.random_graphs.arrays import (
    BF16,
    F32,
    F64,
    FLOAT8S,
    HALVES,
    I32,
    I64,
    NIBBLES,
    U32,
    code_of,
)
from support.random_graphs.rules import is_left_open, onnx_runtime_strays, reference_strays

# ONNX Runtime's f32 kernels for these bound the absolute error only.
_APPROXIMATED = {"Sigmoid", "Tanh", "Erf", "Softplus", "Gelu", "Mish", "Elu", "Selu", "Celu"}


class Oracle(IntEnum):
    ONNX_RUNTIME = 0
    REFERENCE = 1  # ONNX's ReferenceEvaluator
    INTERPRETER = 2


class InvalidError(Exception):
    """ONNX does not allow this node, or no oracle can run it."""


def _types_of(node, arrays, opset):
    types = {
        name: helper.make_tensor_type_proto(code_of(x.dtype), None) for name, x in arrays.items()
    }
    try:
        schema = onnx.defs.get_schema(node.op_type, opset)
        found = onnx.shape_inference.infer_node_outputs(schema, node, types)
    except (onnx.checker.ValidationError, onnx.shape_inference.InferenceError) as error:
        raise InvalidError(f"types: {error}") from None
    return [helper.tensor_dtype_to_np_dtype(found[x].tensor_type.elem_type) for x in node.output]


def _model(node, arrays, opset, with_shapes=False):
    inputs = [
        helper.make_tensor_value_info(name, code_of(x.dtype), x.shape if with_shapes else None)
        for name, x in arrays.items()
    ]
    graph = helper.make_graph(
        [node], "node", inputs, [onnx.ValueInfoProto(name=x) for x in node.output]
    )
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", opset)], ir_version=10)


@lru_cache(64)
def _session(model):
    """None if there is no kernel for these types."""
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.intra_op_num_threads, options.log_severity_level = 1, 4
    options.enable_cpu_mem_arena = False
    try:
        return onnxruntime.InferenceSession(model, options, ["CPUExecutionProvider"])
    except Exception:  # its errors have no base of their own
        return None


def _widened(arrays, wide):
    return {n: x.astype(wide) if x.dtype in (*HALVES, F32) else x for n, x in arrays.items()}


def _onnx_runtime(node, arrays, types, opset):
    if any(t in (*FLOAT8S, *NIBBLES) for t in (*types, *(x.dtype for x in arrays.values()))):
        return None  # they cannot pass through its Python interface
    if node.op_type in ("Cast", "ConstantOfShape") and types[0] == BF16:
        return None
    for wide in [F64, F32] if node.op_type in _APPROXIMATED else [F32]:
        feed = _widened(arrays, wide)
        if session := _session(_model(node, feed, opset).SerializeToString()):
            try:
                return session.run(None, feed)
            except Exception as error:
                is_empty = any(x.size == 0 for x in arrays.values())
                if is_empty or "NOT_IMPLEMENTED" in str(error):
                    return None
                raise InvalidError(f"ONNX Runtime: {error}") from None
    return None


def _reference(node, arrays, opset):
    wide = F64 if node.op_type in ("Elu", "Selu") else F32
    feed = {name: x.copy() for name, x in _widened(arrays, wide).items()}
    try:
        with warnings.catch_warnings(action="ignore"):
            return ReferenceEvaluator(_model(node, feed, opset)).run(None, feed)
    except Exception as error:
        raise InvalidError(f"reference: {error}") from None


def evaluate(node, known, opset):
    """The node's results, and who gave them. f16 and bf16 are computed in f32 and then rounded."""
    arrays = {name: known[name] for name in node.input if name}
    operands = [known[name] for name in node.input if name]
    types, results = _types_of(node, arrays, opset), None
    if node.op_type == "ReduceMean" and operands[0].dtype in (I32, U32):  # or the sum would wrap
        operands[0] = arrays[node.input[0]] = operands[0].astype(I64)
    if node.op_type in ("Div", "Mod", "Pow"):  # their rules pair the elements
        try:
            np.broadcast_shapes(*(x.shape for x in operands))
        except ValueError as error:
            raise InvalidError(str(error)) from None
    if not is_left_open(node, operands, types):
        if not onnx_runtime_strays(node, operands):
            results, oracle = _onnx_runtime(node, arrays, types, opset), Oracle.ONNX_RUNTIME
        if results is None and not reference_strays(node, operands):
            results, oracle = _reference(node, arrays, opset), Oracle.REFERENCE
    if results is None:
        model = _model(node, arrays, opset, with_shapes=True)
        results, oracle = interpret(model, list(arrays.values())), Oracle.INTERPRETER
    return [np.asarray(x).astype(t) for x, t in zip(results, types, strict=True)], oracle
