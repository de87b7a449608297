"""Makes a product of two dequantised factors a product of bytes, summed in i32.

The scales move behind the sum, and so do the zero points:
`Σ(a - p)(b - q) = Σab - qΣa - pΣ(b - q)`, which holds even if the sums wrap.
What is left is what dot and matrix instructions compute.
"""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import replace
from functools import cache

from tilefit.ir.address import axes_over, only_axes, volume
from tilefit.ir.dtypes import I32, DType
from tilefit.ir.graph import Compute, Graph, Load, Tensor
from tilefit.ir.index import at_most
from tilefit.ir.patterns.accesses import is_constant
from tilefit.ir.patterns.contraction import contraction
from tilefit.ir.reduction import MAX, SUM, Reduce, reduce
from tilefit.ir.scalar import Apply, Const, Scalar, apply, cast, within
from tilefit.ir.term import Term, find, rewrite
from tilefit.transforms.levels import NO_ZERO, LevelFinder, Levels, flipped, other_byte
from tilefit.transforms.outline import Outliner, rewrite_nodes
from tilefit.transforms.simplify_levels import BYTES, simplified
from tilefit.transforms.split_axes import split_node


def multiply_levels(graph: Graph, types: tuple[DType, DType]) -> Graph:
    """`types` are the bytes that the target likes for activations and for weights."""
    producers = {node.result: node for node in graph.nodes if isinstance(node, Compute)}
    to_flip: set[Tensor] = set()

    def visit(node: Compute, outliner: Outliner) -> Compute:
        if len(totals := find(Reduce, node.body)) != 1:
            return node
        (total,) = totals
        if total.reducer is MAX:
            value = _largest(total, producers)
        elif (factors := _factors(total, producers)) and contraction(split_node(node)):
            pairs = list(zip(factors, types, strict=True))
            others = [x.level for x, dtype in pairs if x.level.dtype is not dtype]
            to_flip.update(x.tensor for x in find(Load, *others) if x.dtype in BYTES)
            lhs, rhs = (factor.as_type(dtype) for factor, dtype in pairs)
            value = _product(total, lhs, rhs, node, outliner)
        else:
            return node
        return replace(node, body=rewrite(node.body, {total: value}.get))

    graph = rewrite_nodes(graph, visit)
    return _with_flipped(graph, to_flip) if to_flip else graph


def _factors(total: Reduce, producers: Mapping[Tensor, Compute]) -> tuple[Levels, Levels] | None:
    """With the weights last."""
    term, finder = total.values[0], LevelFinder(producers, total.axes)
    if total.reducer is not SUM or not isinstance(term, Apply) or term.op != "mul":
        return None
    lhs, rhs = map(finder.find, term.operands)
    if lhs is None or rhs is None or total.dtype in BYTES:
        return None
    if total.dtype is not I32:  # whose sums would wrap anyway
        if lhs.reach is None or rhs.reach is None:
            return None
        if not at_most(volume(total.axes) * lhs.reach * rhs.reach, int(I32.highest)):
            return None
    return (rhs, lhs) if is_constant(lhs.level) and not is_constant(rhs.level) else (lhs, rhs)


def _product(total: Reduce, lhs: Levels, rhs: Levels, node: Compute, outliner: Outliner) -> Scalar:
    def summed(term: Scalar) -> Scalar:
        return outliner.looked_up(reduce(SUM, total.axes, (simplified(term),)), node.axes)

    left, right = cast(lhs.padded, I32), cast(rhs.padded, I32)
    value = reduce(SUM, total.axes, (left * right,))
    if rhs.zero is not NO_ZERO:
        value -= rhs.zero * summed(left)
    if lhs.zero is not NO_ZERO:
        value -= lhs.zero * summed(right - rhs.zero)
    value = cast(value, total.dtype)
    for op in ("mul", "div"):  # a reciprocal would make 41 / 41 less than 1
        if scales := [scale for how, scale in (*lhs.scales, *rhs.scales) if how == op]:
            value = apply(op, value, math.prod(scales[1:], start=scales[0]))
    return value


def _largest(total: Reduce, producers: Mapping[Tensor, Compute]) -> Scalar:
    """Dequantising keeps the order, so a pool can compare the bytes."""
    found = LevelFinder(producers, total.axes, total.dtype.lowest).find(total.values[0])
    if found is None or not found.scales or found.reach is None:
        return total
    scales = [(op, simplified(scale)) for op, scale in found.scales]
    if not all(isinstance(scale, Const) and 0 < scale.value < math.inf for _, scale in scales):
        return total
    level = within(found.bounds, found.level, found.level.dtype.lowest)
    value = cast(cast(reduce(MAX, total.axes, (level,)), I32) - found.zero, total.dtype)
    for op, scale in scales:
        value = apply(op, value, scale)
    return value


def _with_flipped(graph: Graph, wanted: set[Tensor]) -> Graph:
    """These tensors are stored in the other signedness. Those that must stay get a copy."""
    movable = {
        node.result
        for node in graph.nodes
        if isinstance(node, Compute) and node.is_plain and node.result.dtype in BYTES
    }
    movable -= {*graph.pinned, *(node.base for node in graph.nodes)}
    moved = {x: Tensor(other_byte(x.dtype), x.shape) for x in wanted & movable}

    def visit(node: Compute, outliner: Outliner) -> Compute:
        def read_flipped(access: Load) -> Scalar:
            source, indices = access.tensor, [rewrite(index, step) for index in access.indices]
            if source in moved:
                return moved[source][indices]
            at = axes_over("i", source.shape)
            copy = outliner.store(flipped(source[at]), only_axes(at))
            return copy[[i for i, extent in zip(indices, source.shape, strict=True) if extent != 1]]

        flips: dict[Term, Load] = {flipped(x): x for x in node.loads if x.tensor in wanted}

        @cache
        def step(term: Term) -> Scalar | None:
            if term in flips:
                return read_flipped(flips[term])
            is_moved = isinstance(term, Load) and term.tensor in moved
            return flipped(read_flipped(term)) if isinstance(term, Load) and is_moved else None

        body = rewrite(node.body, step) if flips else node.body
        if node.result in moved:
            return replace(node, result=moved[node.result], body=flipped(body))
        return replace(node, body=body)

    return rewrite_nodes(graph, visit)
