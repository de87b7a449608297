"""Activations, normalisations and products, each fused with its neighbours."""

from __future__ import annotations

from functools import partial

from tilefit.frontends.onnx.attributes import choice, stashed
from tilefit.frontends.onnx.lowerings.microsoft.signature import (
    WINDOW,
    operator,
    passed_on,
    standard,
)
from tilefit.frontends.onnx.table import Node
from tilefit.ir.dtypes import F32, I32
from tilefit.ir.graph import Tensor
from tilefit.ir.reduction import SUM
from tilefit.ir.scalar import Scalar, apply, cast
from tilefit.ops.builder import fail, normalize_axis, require_at_most
from tilefit.ops.elementwise import broadcast_to, convert, elementwise, full
from tilefit.ops.formulas import gelu, swish
from tilefit.ops.matrix import matmul, transpose_matrices
from tilefit.ops.movement import move_axis, narrow, squeeze, take
from tilefit.ops.reductions import reduce, rms_normalize, scale_and_shift, standardize
from tilefit.ops.shapes import extents_of, require_shape

_ACTIVATIONS = {  # with the attributes that their parameters stand for
    "Relu": (),
    "Tanh": (),
    "Sigmoid": (),
    "Softplus": (),
    "Softsign": (),
    "HardSwish": (),
    "Elu": ("alpha",),
    "LeakyRelu": ("alpha",),
    "HardSigmoid": ("alpha", "beta"),
    "Clip": ("min", "max"),
}
_PARAMETERS = ("activation_alpha", "activation_beta")


def plus(x: Tensor, *addends: Tensor | None) -> Tensor:
    """In f32. The addends broadcast to `x`."""
    for addend in filter(None, addends):
        x = elementwise(Scalar.__add__, x, broadcast_to(addend, x.shape))
    return x


def _gelu(node: Node, *, with_tanh: bool) -> Tensor:
    x = plus(node[0], node.optional(1))
    return elementwise(partial(gelu, with_tanh=with_tanh), x, dtype=node[0].dtype)


operator("Gelu", "real")(partial(_gelu, with_tanh=False))
operator("BiasGelu", "real:T real:T")(partial(_gelu, with_tanh=False))
operator("FastGelu", "real:T real:T?")(partial(_gelu, with_tanh=True))


@operator("QuickGelu", "real", {"alpha": float})
def quick_gelu(node: Node) -> Tensor:
    return elementwise(partial(swish, alpha=node.get("alpha", 1.702)), node[0], dtype=node[0].dtype)


@operator(
    "SimplifiedLayerNormalization",
    "float float",
    {"axis": int, "epsilon": float, "stash_type": int},
    domain="",
)
def simplified_layer_norm(node: Node) -> list[Tensor]:
    x = node[0]
    axes = range(normalize_axis(node.get("axis", -1), x.rank), x.rank)
    result, factor = rms_normalize(stashed(node, x), axes, node.get("epsilon", 1e-5))
    return [scale_and_shift(result, node[1], None, node[1].dtype), factor]


@operator("SkipLayerNormalization", "real:T real:T real:T real:T? real:T?", {"epsilon": float})
def skip_layer_norm(node: Node) -> list[Tensor]:
    total, dtype = plus(node[0], node[1], node.optional(4)), node[0].dtype
    result, mean, factor = standardize(total, [-1], node.get("epsilon", 1e-12))
    result = scale_and_shift(result, node[2], node.optional(3), dtype)
    return [result, mean, factor, convert(total, dtype)]


@operator("SkipSimplifiedLayerNormalization", "real:T real:T real:T real:T?", {"epsilon": float})
def skip_simplified_layer_norm(node: Node) -> list[Tensor]:
    total, dtype = plus(node[0], node[1], node.optional(3)), node[0].dtype
    result, factor = rms_normalize(total, [-1], node.get("epsilon", 1e-12))
    result = scale_and_shift(result, node[2], None, dtype)
    return [result, full(factor.shape, 0, F32), factor, convert(total, dtype)]


@operator(
    "EmbedLayerNormalization",
    "index index? real:T real:T real:T? real:T real:T index? index?",
    {"epsilon": float, "mask_index_type": int},
)
def embed_layer_norm(node: Node) -> list[Tensor]:
    (batch, tokens), dtype = extents_of(node[0], 2, "input_ids"), node[2].dtype
    extents_of(node[2], 2, "word_embedding")
    places = extents_of(node[3], 2, "position_embedding")[0]
    if node.optional(8):
        positions = take(node[3], node[8], 0)
    else:
        require_at_most(tokens, places, "there are more tokens than position embeddings")
        positions = narrow(node[3], 0, 0, tokens)
    segments = take(node[4], node[1], 0) if node.optional(1) or node.optional(4) else None
    total = plus(take(node[2], node[0], 0), positions, segments)
    result = standardize(total, [-1], node.get("epsilon", 1e-12))[0]
    mask = node.optional(7) or full((batch, tokens), 0, I32)
    require_shape(mask, (batch, tokens), "mask")
    lengths = reduce(SUM, elementwise(lambda x: cast(apply("eq", x, 1), I32), mask), [1])
    result = scale_and_shift(result, node[5], node[6], dtype)
    return [result, squeeze(lengths, [1]), convert(total, dtype)]


@operator(
    "FusedMatMul",
    "real:T real:T",
    dict.fromkeys(("transA", "transB", "transBatchA", "transBatchB"), int) | {"alpha": float},
)
def fused_matmul(node: Node) -> Tensor:
    def operand(x: Tensor, name: str) -> Tensor:
        x = move_axis(x, 0, -2) if node.get(f"transBatch{name}") and x.rank > 2 else x
        return transpose_matrices(x) if node.get(f"trans{name}") else x

    result, alpha = matmul(operand(node[0], "A"), operand(node[1], "B")), node.get("alpha", 1.0)
    return elementwise(lambda value: value * alpha, result, dtype=result.dtype)


def _activated(node: Node, x: Tensor, parameters: list[float | None]) -> Tensor:
    if not node.get("activation"):
        return x
    name = choice(node, "activation", *_ACTIVATIONS)
    if len(parameters) < len(_ACTIVATIONS[name]):
        fail(f"{name} needs {len(_ACTIVATIONS[name])} `activation_params`")
    given = zip(_ACTIVATIONS[name], parameters, strict=False)
    return standard(node, name, x, **{key: value for key, value in given if value is not None})


@operator(
    "FusedConv",
    "real:T real:T real:T? real:T?",
    WINDOW | {"dilations": [int], "group": int, "activation": str, "activation_params": [float]},
)
def fused_conv(node: Node) -> Tensor:
    window = passed_on(node, "activation", "activation_params")
    result = plus(standard(node, "Conv", *node.inputs[:3], **window), node.optional(3))
    return convert(_activated(node, result, node.get("activation_params", [])), node[0].dtype)


@operator(
    "FusedGemm",
    "real:T real:T real:T?",
    dict.fromkeys(("alpha", "beta", "activation_alpha", "activation_beta"), float)
    | {"transA": int, "transB": int, "activation": str},
)
def fused_gemm(node: Node) -> Tensor:
    result = standard(node, "Gemm", *node.inputs, **passed_on(node, "activation", *_PARAMETERS))
    return _activated(node, result, list(map(node.get, _PARAMETERS)))
