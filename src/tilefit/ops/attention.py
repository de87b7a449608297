"""Scaled dot-product attention."""

from __future__ import annotations

from tilefit.ir.dtypes import BOOL
from tilefit.ir.graph import Tensor
from tilefit.ir.index import Index, floordiv, mod
from tilefit.ir.reduction import MAX, SUM, softmax_shift
from tilefit.ir.scalar import Scalar, apply, cast, index_value, select
from tilefit.ops.builder import compute, fail, replaced, require
from tilefit.ops.elementwise import broadcast_to, convert, elementwise
from tilefit.ops.matrix import matmul, transpose_matrices
from tilefit.ops.movement import move_axis, reshape
from tilefit.ops.reductions import reduce, softmax


def split_heads(x: Tensor, heads: int) -> Tensor:
    """(batch, token, head * feature) as (batch, head, token, feature)."""
    if x.rank != 3:
        fail(f"{x} must have a batch, tokens and features")
    require(mod(x.shape[2], heads), "the heads do not divide the features", heads, x.shape[2])
    size = x.shape[2] // heads
    return compute(
        (x.shape[0], heads, x.shape[1], size),
        lambda item, head, token, feature: x[item, token, head * size + feature],
        x.dtype,
    )


def merge_heads(x: Tensor) -> Tensor:
    return reshape(move_axis(x, 1, 2), (x.shape[0], x.shape[2], x.shape[1] * x.shape[3]))


def share_heads(x: Tensor, heads: Index, axis: int = 1) -> Tensor:
    """`x` with `heads` along the axis, where each of its own serves a run of them."""
    own = x.shape[axis]
    if own == heads:
        return x
    run = floordiv(heads, own)
    require(heads - run * own, "the head counts do not divide", heads, own)
    shape = replaced(x.shape, axis, heads)
    return compute(shape, lambda *at: x[replaced(at, axis, floordiv(at[axis], run))], x.dtype)


def masked_softmax(scores: Tensor, axis: int) -> Tensor:
    """A row that is minus infinity throughout gives zeros."""
    shift = elementwise(softmax_shift, reduce(MAX, scores, [axis]))
    weights = elementwise(lambda score, shift: apply("exp", score - shift), scores, shift)
    factor = elementwise(lambda t: select(t <= 0, 0, 1 / t), reduce(SUM, weights, [axis]))
    return elementwise(Scalar.__mul__, weights, factor, dtype=scores.dtype)


def attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None,
    scale: Scalar | None,
    *,
    is_causal: bool = False,
) -> Tensor:
    """A mask of truth values says which keys count. Any other is added to the scores."""
    dtype = query.dtype.compute
    factor = (
        1 / apply("sqrt", cast(index_value(query.shape[-1]), dtype)) if scale is None else scale
    )
    products = matmul(convert(query, dtype), transpose_matrices(convert(key, dtype)))
    bias = mask and broadcast_to(mask, products.shape)

    def score(*at: Index) -> Scalar:
        result = products[at] * factor
        if bias and bias.dtype.is_float:
            result += cast(bias[at], dtype)
        elif bias:
            result = select(cast(bias[at], BOOL), result, dtype.lowest)
        return (
            select(index_value(at[-2] - at[-1]) < 0, dtype.lowest, result) if is_causal else result
        )

    scores = compute(products.shape, score)
    weights = masked_softmax(scores, -1) if mask else softmax(scores, [-1])
    return convert(matmul(weights, convert(value, dtype)), query.dtype)
