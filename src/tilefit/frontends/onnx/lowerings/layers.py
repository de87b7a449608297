"""Matrix products, convolutions and pools."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from tilefit.frontends.onnx.table import Node, lowers
from tilefit.ir.graph import Tensor
from tilefit.ir.index import Index, ceildiv, maximum
from tilefit.ir.reduction import MAX
from tilefit.ir.scalar import Scalar
from tilefit.ops import windows as ops
from tilefit.ops.builder import fail
from tilefit.ops.elementwise import broadcast_to, elementwise
from tilefit.ops.matrix import matmul, transpose_matrices
from tilefit.ops.reductions import per_channel
from tilefit.ops.windows import Window


@lowers("MatMul")
def matmul_(node: Node) -> Tensor:
    return matmul(node[0], node[1])


def _scaled(x: Tensor, factor: float) -> Tensor:
    if factor == 1:
        return x
    if not x.dtype.is_float and not float(factor).is_integer():
        fail(f"integers cannot be scaled by {factor}")
    return elementwise(lambda value: value * factor, x, dtype=x.dtype)


def _plus(x: Tensor, addend: Tensor) -> Tensor:
    return elementwise(Scalar.__add__, x, broadcast_to(addend, x.shape), dtype=x.dtype)


@lowers("Gemm")
def gemm(node: Node) -> Tensor:
    if node[1].rank != 2 or (node[0].rank != 2 and node.opset < 29):
        fail(f"both operands must be matrices: {node[0]} and {node[1]}")
    lhs = transpose_matrices(node[0]) if node.get("transA") else node[0]
    rhs = transpose_matrices(node[1]) if node.get("transB") else node[1]
    result, beta = _scaled(matmul(lhs, rhs), node.get("alpha", 1.0)), node.get("beta", 1.0)
    return _plus(result, _scaled(node[2], beta)) if node.optional(2) and beta else result


def _per_axis(node: Node, name: str, count: int, least: int) -> list[int]:
    values: list[int] = node.get(name) or [least] * count
    if len(values) != count or min(values, default=least) < least:
        fail(f"`{name}` must be {count} numbers from {least} up, not {values}")
    return values


def _windows(node: Node, sizes: Sequence[Index]) -> list[Window]:
    rank = len(sizes)
    if rank < 1 or node[0].rank != rank + 2:
        fail(f"a window of {rank} axes does not suit {node[0]}")
    if node.get("auto_pad", "NOTSET") not in ("", "NOTSET", "VALID", "SAME_UPPER", "SAME_LOWER"):
        fail(f"unknown `auto_pad` {node.get('auto_pad')!r}")
    pads = _per_axis(node, "pads", 2 * rank, 0)
    strides, dilations = (_per_axis(node, name, rank, 1) for name in ("strides", "dilations"))
    rounding = [bool(node.get("ceil_mode"))] * rank
    return list(map(Window, sizes, strides, dilations, pads[:rank], pads[rank:], rounding))


def _share_padding(window: Window, total: Index, node: Node) -> Window:
    before = total // 2 if node.get("auto_pad") == "SAME_UPPER" else total - total // 2
    return replace(window, before=before, after=total - before, round_up=False)


def _sliding_windows(node: Node, sizes: Sequence[Index]) -> list[Window]:
    windows = _windows(node, sizes)
    if not node.get("auto_pad", "").startswith("SAME"):
        return windows
    return [
        _share_padding(w, maximum((ceildiv(n, w.stride) - 1) * w.stride + w.span - n, 0), node)
        for w, n in zip(windows, node[0].shape[2:], strict=True)
    ]


def _groups(node: Node) -> int:
    groups: int = node.get("group", 1)
    return groups if groups >= 1 else fail(f"`group` must be positive, not {groups}")


def _with_bias(result: Tensor, node: Node) -> Tensor:
    return _plus(result, per_channel(node[2], result)) if node.optional(2) else result


@lowers("Conv")
def conv(node: Node) -> Tensor:
    windows = _sliding_windows(node, node[1].shape[2:])
    return _with_bias(ops.convolve(node[0], node[1], windows, _groups(node)), node)


@lowers("ConvTranspose")
def conv_transpose(node: Node) -> Tensor:
    windows = _windows(node, node[1].shape[2:])
    extras = _per_axis(node, "output_padding", len(windows), 0)
    wanted = node.get("output_shape", [])[-len(windows) :]
    if 0 < len(wanted) < len(windows):
        fail(f"`output_shape` must have {len(windows)} extents")
    for axis, (window, extent) in enumerate(zip(windows, node[0].shape[2:], strict=True)):
        if wanted or node.get("auto_pad", "").startswith("SAME"):
            natural = (extent - 1) * window.stride + window.span + extras[axis]
            excess = natural - (wanted[axis] if wanted else extent * window.stride)
            before = maximum(_share_padding(window, excess, node).before, 0)
            window = replace(window, before=before, after=excess - before)
        windows[axis] = replace(window, after=window.after - extras[axis])
    return _with_bias(ops.convolve_transposed(node[0], node[1], windows, _groups(node)), node)


def _pool_windows(node: Node) -> list[Window]:
    return _sliding_windows(node, _per_axis(node, "kernel_shape", node[0].rank - 2, 1))


@lowers("MaxPool")
def max_pool(node: Node) -> Tensor:
    return ops.pool(MAX, node[0], _pool_windows(node), node[0].dtype)


@lowers("AveragePool")
def average_pool(node: Node) -> Tensor:
    count_padding = bool(node.get("count_include_pad"))
    return ops.average_pool(node[0], _pool_windows(node), count_padding=count_padding)
