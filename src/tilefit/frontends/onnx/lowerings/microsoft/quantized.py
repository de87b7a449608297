"""Operators on quantised tensors."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from functools import partial

from tilefit.frontends.onnx.attributes import positive
from tilefit.frontends.onnx.lowerings import quantization
from tilefit.frontends.onnx.lowerings.microsoft.layers import plus
from tilefit.frontends.onnx.lowerings.microsoft.signature import (
    WINDOW,
    check_inputs,
    operator,
    passed_on,
    standard,
)
from tilefit.frontends.onnx.lowerings.quantization import matrix_product, product_scale, requantized
from tilefit.frontends.onnx.table import Node
from tilefit.ir.dtypes import F32, I32, I64, U8
from tilefit.ir.graph import Tensor
from tilefit.ir.index import Index, ceildiv
from tilefit.ir.scalar import Scalar, cast, dynamic, index_value, select
from tilefit.ops import quantization as ops
from tilefit.ops.builder import (
    compute,
    fail,
    normalize_axis,
    replaced,
    require_at_most,
    require_equal,
)
from tilefit.ops.elementwise import convert, elementwise, full
from tilefit.ops.matrix import transpose_matrices
from tilefit.ops.movement import concatenate, move_axis, reshape
from tilefit.ops.packed_matmul import packed_matmul
from tilefit.ops.reductions import softmax
from tilefit.ops.shapes import extents_of, require_shape

_OPERAND, _RESULT = "byte:T real byte:T?", "real byte:T?"

operator("QuantizeLinear", "real real any?", {"axis": int})(quantization.quantize_linear)
operator("DequantizeLinear", "any:T real any:T?", {"axis": int})(quantization.dequantize_linear)


def _scale_and_zero(node: Node, position: int) -> tuple[Tensor, Tensor | None]:
    zero = node.optional(position + 1)
    scale = ops.single(node[position], f"input {position}")
    return scale, zero and ops.single(zero, f"input {position + 1}")


def _real(node: Node, position: int) -> Tensor:
    """The input, by the scale and the zero point that follow it."""
    return ops.dequantize(node[position], *_scale_and_zero(node, position + 1))


def _in_reals(function: Callable[..., Tensor], count: int, node: Node) -> Tensor:
    result = function(node, *(_real(node, 3 * n) for n in range(count)))
    return ops.quantize(result, *_scale_and_zero(node, 3 * count), node[0].dtype)


def _standard(op_type: str, node: Node, *operands: Tensor) -> Tensor:
    attributes = passed_on(node, "channels_last")
    if not node.get("channels_last"):
        return standard(node, op_type, *operands, **attributes)
    if operands[0].rank < 3:
        fail(f"{operands[0]} is no image")
    result = standard(node, op_type, move_axis(operands[0], -1, 1), **attributes)
    return move_axis(result, 1, -1)


for _name, _count, _attributes in (
    ("Add", 2, {}),
    ("Mul", 2, {}),
    ("Sigmoid", 1, {}),
    ("LeakyRelu", 1, {"alpha": float}),
    ("GlobalAveragePool", 1, {"channels_last": int}),
    ("AveragePool", 1, WINDOW | {"channels_last": int, "ceil_mode": int, "count_include_pad": int}),
):
    _register = operator(f"QLinear{_name}", " ".join([*[_OPERAND] * _count, _RESULT]), _attributes)
    _register(partial(_in_reals, partial(_standard, _name), _count))


def _softmax(node: Node, x: Tensor) -> Tensor:
    axis, is_flat = node.get("axis", -1), positive(node, "opset", None) < 13
    return softmax(x, range(normalize_axis(axis, x.rank), x.rank) if is_flat else [axis])


operator("QLinearSoftmax", f"{_OPERAND} {_RESULT}", {"axis": int, "opset": int})(
    partial(_in_reals, _softmax, 1)
)


@operator("QLinearWhere", f"bool {_OPERAND} {_OPERAND} {_RESULT}")
def quantized_where(node: Node) -> Tensor:
    chosen = elementwise(select, node[0], _real(node, 1), _real(node, 4))
    return ops.quantize(chosen, *_scale_and_zero(node, 7), node[1].dtype)


@operator("QLinearConcat", None, {"axis": int})
def quantized_concat(node: Node) -> Tensor:
    count = max(len(node.inputs) // 3, 1)
    check_inputs(node, " ".join([_RESULT, *[_OPERAND] * count]).split())
    if node.get("axis") is None:
        fail("`axis` is missing")
    reals = [_real(node, 2 + 3 * n) for n in range(count)]
    parts = [ops.quantize(x, *_scale_and_zero(node, 0), node[2].dtype) for x in reals]
    return concatenate(parts, node.get("axis"))


@operator(
    "QGemm",
    "byte:A real byte:A? byte:B real byte:B? i32? real? byte?",
    {"alpha": float, "transA": int, "transB": int},
)
def quantized_gemm(node: Node) -> Tensor:
    inputs = list(node.inputs)
    for position, name in ((0, "A"), (3, "B")):
        extents_of(node[position], 2, name)
        if node.get(f"trans{name}"):
            inputs[position] = transpose_matrices(node[position])
    node, alpha = replace(node, inputs=inputs), node.get("alpha", 1.0)
    total = plus(matrix_product(node, 0, 2, 3, 5), node.optional(6))
    scale = elementwise(lambda value: value * alpha, product_scale(node, 0, 1, 3, 4))
    if node.optional(7) or node.optional(8):
        return requantized(total, scale, node, 7)
    return ops.dequantize(total, scale, None)


@operator("MatMulIntegerToFloat", "byte:A byte:B real:T real:T byte:A? byte:B? real:T?")
def integer_matmul_to_float(node: Node) -> Tensor:
    result = ops.dequantize(matrix_product(node, 0, 4, 1, 5), product_scale(node, 0, 2, 1, 3), None)
    return convert(plus(result, node.optional(6)), node[2].dtype)


@operator("DynamicQuantizeMatMul", "real:T byte:B real:T byte:B? real:T?")
def dynamically_quantized_matmul(node: Node) -> Tensor:
    x, scale, zero = ops.quantize_dynamically(node[0])
    inputs = [x, node[1], scale, node[2], zero, node.optional(3), node.optional(4)]
    return convert(integer_matmul_to_float(replace(node, inputs=inputs)), node[0].dtype)


def _field_width(node: Node) -> int:
    width: int = node.get("bits", 4)
    return width if width in (2, 4, 8) else fail(f"`bits` must be 2, 4 or 8, not {width}")


@operator(
    "MatMulNBits",
    "real:T ui8 real:T any? index? real:T?",
    dict.fromkeys(("K", "N", "bits", "block_size", "accuracy_level"), int)
    | {"weight_prepacked": 0},
    limit="no `g_idx`; every `accuracy_level` computes in f32",
)
def n_bit_matmul(node: Node) -> Tensor:
    x, width, zeros = node[0], _field_width(node), node.optional(3)
    depth, columns, block = (positive(node, name, None) for name in ("K", "N", "block_size"))
    if node.optional(4):
        fail("`g_idx` is not supported")
    if block % 8 or x.rank == 0:
        fail(f"{x} cannot be multiplied in blocks of {block}")
    require_equal(x.shape[-1], depth, "the last extent and `K` differ")
    blocks = ceildiv(depth, block)
    if zeros is None:
        zeros = full((columns, blocks), 1 << width - 1, F32)
    elif zeros.dtype is U8:
        packed = reshape(zeros, (columns, ceildiv(blocks * width, 8)))
        zeros = ops.unpack_fields(packed, width, blocks)
    weights = reshape(node[1], (columns, blocks, block * width // 8))
    scales, zeros = (reshape(each, (columns, blocks)) for each in (node[2], zeros))
    return convert(plus(packed_matmul(x, weights, scales, zeros, width), node.optional(5)), x.dtype)


@operator(
    "GatherBlockQuantized",
    "any:T index real any:T?",
    dict.fromkeys(("bits", "block_size", "gather_axis", "quantize_axis"), int),
    limit="integer data only",
)
def gather_block_quantized(node: Node) -> Tensor:
    x, indices, scales, zeros = node[0], node[1], node[2], node.optional(3)
    axis = normalize_axis(node.get("gather_axis", 0), x.rank)
    blocked = normalize_axis(node.get("quantize_axis", 1), x.rank)
    block, usual = positive(node, "block_size", 128), 0
    if not x.dtype.is_integer or x.dtype.width > 8:
        fail(f"input 0 cannot be {x}")
    if x.dtype is U8:
        width = _field_width(node)
        x, usual = ops.unpack_fields(x, width, x.shape[-1] * (8 // width)), 1 << width - 1
        zeros = zeros and ops.unpack_fields(zeros, width, extents_of(scales, x.rank, "scales")[-1])
    zeros, extent = zeros or full(scales.shape, usual, I32), x.shape[axis]
    require_at_most(1, extent, "it takes elements from an empty axis")
    for values, name in ((scales, "scales"), (zeros, "zero_points")):
        require_shape(values, replaced(x.shape, blocked, ceildiv(x.shape[blocked], block)), name)

    def element(*at: Index) -> Scalar:
        given = cast(indices[at[axis : axis + indices.rank]], I64)
        given = select(given < 0, given + index_value(extent), given)
        is_inside = (given >= 0) & (given < index_value(extent))  # if not, the result is zero
        row = dynamic(select(is_inside, given, 0), extent)
        own = (*at[:axis], row, *at[axis + indices.rank :])
        group = replaced(own, blocked, own[blocked] // block)
        steps = cast(x[own], I32) - cast(zeros[group], I32)
        return select(is_inside, cast(steps, F32) * scales[group], 0)

    return compute(replaced(x.shape, axis, *indices.shape), element, scales.dtype)
