"""The QOrdered operators: on i8 without zero points, in the orders that the optimiser writes."""

from __future__ import annotations

from functools import partial

from tilefit.frontends.onnx.attributes import positive
from tilefit.frontends.onnx.lowerings.microsoft.attention import visible
from tilefit.frontends.onnx.lowerings.microsoft.layers import plus
from tilefit.frontends.onnx.lowerings.microsoft.signature import operator, passed_on, standard
from tilefit.frontends.onnx.table import Node
from tilefit.ir.dtypes import F32, I8
from tilefit.ir.graph import Tensor
from tilefit.ir.scalar import apply
from tilefit.ops.attention.dot_product import masked_softmax, with_mask
from tilefit.ops.attention.heads import merge_heads, split_heads
from tilefit.ops.checks import extents_of, require_shape
from tilefit.ops.elementwise import convert, elementwise, number
from tilefit.ops.matrix import matmul, transpose_matrices
from tilefit.ops.movement import reshape
from tilefit.ops.quantized import affine as ops
from tilefit.ops.scalars.activations import gelu

_BY_COLUMNS, _BY_ROWS = 0, 1
_ROWS = {"order_X": _BY_ROWS, "order_Y": _BY_ROWS}
_LIMIT = "data in rows, and weights in columns"


def _real(node: Node, position: int) -> Tensor:
    """The input, by the scale that follows it."""
    return ops.dequantize(node[position], ops.single(node[position + 1], "scale"), None)


def _quantized(x: Tensor, scale: Tensor) -> Tensor:
    return ops.quantize(x, ops.single(scale, "scale"), None, I8)


def _rounded(x: Tensor, scale: Tensor | None) -> Tensor:
    return ops.dequantize(_quantized(x, scale), ops.single(scale, "scale"), None) if scale else x


def _linear(x: Tensor, weights: Tensor, scale: Tensor, bias: Tensor | None) -> Tensor:
    """The weights are stored by column, whatever their shape says."""
    weights = transpose_matrices(reshape(weights, extents_of(weights, 2, "weights")[::-1]))
    return plus(
        matmul(x, ops.dequantize(weights, ops.along(scale, weights, 1, 0, "scale"), None)), bias
    )


@operator("QOrderedGelu", "i8 real real", _ROWS, limit=_LIMIT)
def ordered_gelu(node: Node) -> Tensor:
    return _quantized(elementwise(partial(gelu, with_tanh=False), _real(node, 0)), node[2])


@operator(
    "QOrderedLayerNormalization",
    "i8 real real:T real:T? real",
    _ROWS | {"axis": int, "epsilon": float},
    limit=_LIMIT,
)
def ordered_layer_norm(node: Node) -> Tensor:
    operands = _real(node, 0), convert(node[2], F32), node.optional(3)
    return _quantized(standard(node, "LayerNormalization", *operands, **passed_on(node)), node[4])


@operator(
    "QOrderedMatMul",
    "i8 real i8 real real real? i8? real?",
    {"order_A": _BY_ROWS, "order_B": _BY_COLUMNS, "order_Y": _BY_ROWS},
    limit=_LIMIT,
)
def ordered_matmul(node: Node) -> Tensor:
    result = _linear(_real(node, 0), node[2], node[3], node.optional(5))
    return _quantized(plus(result, node.optional(6) and _real(node, 6)), node[4])


@operator(
    "QOrderedAttention",
    "i8 real real real real i8 i8 i8 real real real real real real real? real? real i32?",
    {"order_input": _BY_ROWS, "order_weight": _BY_COLUMNS, "order_output": _BY_ROWS}
    | {"num_heads": int, "qkv_hidden_sizes": [int], "unidirectional": 0},
    limit=f"{_LIMIT}; no past, bias or `unidirectional`",
)
def ordered_attention(node: Node) -> Tensor:
    x, heads = _real(node, 0), positive(node, "num_heads", None)
    batch, tokens, features = extents_of(x, 3, "input")
    for n, size in enumerate(node.get("qkv_hidden_sizes", [])[:3]):
        require_shape(node[5 + n], (features, size), "weight")
    query, key, value = (
        split_heads(
            _rounded(_linear(x, node[5 + n], node[8 + n], node[11 + n]), node[2 + n]), heads
        )
        for n in range(3)
    )
    products = _rounded(matmul(query, transpose_matrices(key)), node.optional(14))
    scores = elementwise(lambda x: x / apply("sqrt", number(query.shape[3], F32)), products)
    if node.optional(17):
        scores = with_mask(scores, visible(node[17], batch, tokens, tokens))
    weights = _rounded(masked_softmax(scores, -1), node.optional(15))
    return _quantized(merge_heads(matmul(weights, value)), node[16])
