"""Operators on images whose channels come last."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from functools import partial

from tilefit.frontends.onnx.attributes import positive
from tilefit.frontends.onnx.lowerings.microsoft.layers import FUSED_CONV, fused_conv, plus
from tilefit.frontends.onnx.lowerings.microsoft.signature import (
    AVERAGE_POOL,
    CONV,
    MAX_POOL,
    as_standard,
    operator,
)
from tilefit.frontends.onnx.table import Node
from tilefit.ir.graph import Tensor
from tilefit.ops.builder import fail
from tilefit.ops.elementwise import convert, elementwise
from tilefit.ops.movement import move_axis, reshape, unsqueeze
from tilefit.ops.normalization import per_channel, scale_and_shift, standardize_groups
from tilefit.ops.scalars.activations import swish

_GROUPS = dict.fromkeys(("groups", "activation", "channels_last"), int) | {"epsilon": float}


def _channels_first(x: Tensor) -> Tensor:
    return move_axis(x, -1, 1) if x.rank >= 3 else fail(f"{x} is no image")


def _turned(lowering: Callable[[Node], Tensor], images: tuple[int, ...], node: Node) -> Tensor:
    """`lowering` takes the inputs at `images`, and gives its result, with the channels first."""
    inputs = [node.optional(n) for n in range(len(node.inputs))]
    inputs = [_channels_first(x) if x and n in images else x for n, x in enumerate(inputs)]
    return move_axis(lowering(replace(node, inputs=inputs)), 1, -1)


def in_either_layout(lowering: Callable[[Node], Tensor], node: Node) -> Tensor:
    return _turned(lowering, (0,), node) if node.get("channels_last") else lowering(node)


operator("NhwcConv", "float:T float:T float:T?", CONV)(
    partial(_turned, partial(as_standard, "Conv"), (0, 1))
)
operator("NhwcFusedConv", "real:T real:T real:T? real:T?", FUSED_CONV)(
    partial(_turned, fused_conv, (0, 3))
)
operator("NhwcMaxPool", "byte", MAX_POOL)(partial(_turned, partial(as_standard, "MaxPool"), (0,)))
for _name, _attributes in (
    ("MaxPool", MAX_POOL),
    ("AveragePool", AVERAGE_POOL),
    ("GlobalAveragePool", {}),
    ("GlobalMaxPool", {}),
):
    _kind = "any" if _name == "MaxPool" else "real"
    operator(_name, _kind, _attributes, domain="com.ms.internal.nhwc")(
        partial(_turned, partial(as_standard, _name), (0,))
    )


def _group_norm(node: Node, x: Tensor) -> Tensor:
    is_last, activation = node.get("channels_last", 1), node.get("activation", 0)
    if activation not in (0, 1):
        fail(f"`activation` must be 0 or 1, not {activation}")
    x = _channels_first(x) if is_last else x
    normal = standardize_groups(x, positive(node, "groups", None), node.get("epsilon", 1e-5))[0]
    scale, shift = (per_channel(node[n], x) for n in (1, 2))
    result = scale_and_shift(reshape(normal, x.shape), scale, shift, normal.dtype)
    result = convert(elementwise(swish, result) if activation else result, node[0].dtype)
    return move_axis(result, 1, -1) if is_last else result


operator("GroupNorm", "real real:M real:M", _GROUPS)(lambda node: _group_norm(node, node[0]))


@operator("SkipGroupNorm", "real:T real:M real:M real:T real:T?", _GROUPS)
def skip_group_norm(node: Node) -> list[Tensor]:
    x, skip, bias, is_last = node[0], node[3], node.optional(4), node.get("channels_last", 1)
    if skip.rank == 2:
        skip = unsqueeze(skip, range(1, x.rank - 1) if is_last else range(2, x.rank))
    total = convert(plus(x, skip, bias if is_last or not bias else per_channel(bias, x)), x.dtype)
    return [_group_norm(node, total), total]
