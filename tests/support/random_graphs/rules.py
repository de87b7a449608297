"""When an oracle cannot be asked, and which values are too extreme to have one right answer."""

import numpy as np
from onnx import helper

from support.random_graphs.arrays import (
    F64,
    NIBBLES,
    has_nan,
    is_finite,
    is_float,
    is_integer,
    limits,
    sizes_of,
)

_EXTREMES = {"Max", "Min", "ReduceMax", "ReduceMin", "Clip", "Relu", "ArgMax", "ArgMin"}
_IN_F32 = {"Erf", "Gelu", "HardSwish"}  # both oracles, or their constants
_SCATTERS = {"ScatterElements", "ScatterND"}
_PRODUCTS = {"MatMul", "Gemm", "Einsum", "Conv", "ConvTranspose", "ReduceL2", "Attention"}
_PRODUCTS |= {"ReduceSumSquare", "LayerNormalization", "InstanceNormalization", "RMSNormalization"}
# These have one right result at any size.
_ROUNDED_ONCE = {
    "Add",
    "Sub",
    "Mul",
    "Div",
    "Cast",
    "Sin",
    "Cos",
    "IsInf",
    "Where",
    "Sign",
    "Floor",
}
_ROUNDED_ONCE |= {"Equal", "Less", "GreaterOrEqual", "ReduceMax", "ReduceMin", "ArgMax", "ArgMin"}
_ROUNDED_ONCE |= {"Transpose", "Reshape", "Slice", "Shape", "Gather", "Ceil", "Round"}


def attribute(node, name, default=None):
    found = (helper.get_attribute_value(x) for x in node.attribute if x.name == name)
    return next(found, default)


def _fits(array, dtype):
    low, high = limits(dtype)
    wide = array.astype(F64)
    return bool(((wide > low - 1) & (wide < high + 1)).all())


def is_left_open(node, operands, types):
    """ONNX leaves the result open. The interpreter gives that of docs/reference/numerics.md."""
    op, x = node.op_type, operands[0] if operands else None
    if op in ("Div", "Mod") and is_integer(x.dtype):
        overflows = (x == limits(x.dtype)[0]) & (operands[1].astype(F64) == -1)
        return bool((operands[1] == 0).any() or overflows.any())
    if op == "Cast" and is_float(x.dtype) and is_integer(types[0]):
        return types[0] in NIBBLES or not _fits(x, types[0])
    if op == "QuantizeLinear":
        return is_integer(types[0]) and has_nan(x)
    if op == "Pow" and is_integer(x.dtype):
        exact = x.astype(F64) ** operands[1].astype(F64)
        return bool((operands[1] < 0).any()) or not _fits(exact, x.dtype)
    if op == "BitShift":
        return bool((operands[1] >= 8 * x.itemsize).any())
    if op == "ReduceMean" and x.size == 0:
        return True
    if op in ("ReduceMean", "ReduceL2", "ReduceLogSum", "ReduceLogSumExp") and is_integer(x.dtype):
        return op != "ReduceMean" or not _fits(np.abs(x.astype(F64)).sum(), x.dtype)
    if op == "Resize" and attribute(node, "mode") != b"nearest":
        return not is_finite(x)  # whether an element of no weight counts
    if op == "LogSoftmax":
        return bool((x == np.inf).any())  # whether the rest of the row is NaN or -inf
    if op in ("MaxPool", "GlobalMaxPool", "TopK", "Hardmax"):
        return has_nan(x)
    return False


def _cancels(op, x):
    """Both oracles compute `exp(x) - 1` as it is written."""
    return op in ("Elu", "Selu") and bool(((x < 0) & (x > -0.01)).any())


def onnx_runtime_strays(node, operands):
    """Where it is known to differ from ONNX's text and reference."""
    op, x = node.op_type, operands[0] if operands else None
    if op in ("Einsum", "MatMulInteger") and any(y.size == 0 for y in operands):
        return True  # it divides by zero, or leaves the result unwritten
    if op in _EXTREMES | _SCATTERS and any(map(has_nan, operands)):
        return True  # whether a NaN is kept depends on its place
    if op.endswith("Normalization"):  # it multiplies out `(x - mean) * scale`
        if not all(map(is_finite, operands)) or sizes_of(x).max(initial=0) > 1e5:
            return True
    elif op == "ReduceSumSquare" and is_integer(x.dtype):
        return np.square(sizes_of(x)).sum() >= 1 << 31  # it saturates
    if op == "Where" and is_float(operands[1].dtype):  # it turns -0 into 0
        return any((np.signbit(y) & (y == 0)).any() for y in operands[1:])
    if op in _IN_F32 and x.dtype == F64:
        return True
    if op in ("Sigmoid", "Gelu") and (x.astype(F64) < (-3 if x.dtype == F64 else -12)).any():
        return True  # a tiny result loses its digits
    if _cancels(op, x):
        return True
    if op in ("Softmax", "LogSoftmax", "ReduceLogSumExp") and not is_finite(x):
        return x.dtype == F64 or op == "ReduceLogSumExp"  # it passes over a NaN
    if op == "Pow" and is_integer(x.dtype):
        return (np.abs(x.astype(F64)) ** operands[1]).max(initial=0) > 1 << 52
    if op in ("MatMulInteger", "ConvInteger"):  # without VNNI, pairs of products saturate
        return operands[1].dtype.kind == "i" and bool(((x < 0) | (x > 127)).any())
    if op == "ReduceProd" and is_integer(x.dtype):
        return np.log2(sizes_of(x)).sum() > 30
    if op.startswith("Reduce") or op in ("Mod", "Einsum"):
        # Integers pass through doubles, which saturate and lose bits.
        return is_integer(x.dtype) and any(sizes_of(y).max(initial=0) > 1 << 20 for y in operands)
    return False


def reference_strays(node, operands):
    op = node.op_type
    if operands and operands[0].dtype == F64 and _cancels(op, operands[0]):
        return True
    if op == "QuantizeLinear":  # it converts to i32 before it saturates
        return not is_finite(operands[0]) or sizes_of(operands[0]).max(initial=0) > 1e6
    if op == "ReduceMean" and is_integer(operands[0].dtype):  # it passes through doubles
        return sizes_of(operands[0]).max(initial=0) > 1 << 40
    if op == "Resize":  # it takes the nearest element by weights of 0 and 1
        return not is_finite(operands[0])
    if op in (*_SCATTERS, "AveragePool"):  # they pass over a NaN
        return any(map(has_nan, operands))
    return op in (*_IN_F32, "LayerNormalization") and operands[0].dtype == F64


def _is_weighted_mean(node, operands):
    """Whether it is a product by rows of shares, in which no partial sum is beyond the values."""
    shares = operands[0].astype(F64)
    is_mean = node.op_type == "MatMul" and shares.ndim and (shares >= 0).all()
    return is_mean and bool((shares.sum(-1) < 1.1).all() and (sizes_of(shares) > 1e-12).all())


def is_too_extreme(node, operands, results):
    """Overflow and underflow depend on the order of a sum, and on whether a GPU flushes to 0."""

    def digits(arrays):
        return np.log10(np.concatenate([[1], *(sizes_of(x) for x in arrays if is_float(x.dtype))]))

    given, made = digits(operands), digits(results)
    if node.op_type in _ROUNDED_ONCE or (operands and _is_weighted_mean(node, operands)):
        return made.min() < -30
    if node.op_type in _PRODUCTS and np.abs(given).max() > 12:
        return True
    is_product = node.op_type == "ReduceProd" or attribute(node, "reduction") == b"mul"
    if is_product and max(given[given > 0].sum(), -given[given < 0].sum()) > 30:
        return True
    return max(given.max(), np.abs(made).max()) > 30
