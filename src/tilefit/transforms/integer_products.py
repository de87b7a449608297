"""Makes a product of two dequantised factors a product of bytes, summed in i32.

The scales move behind the sum, and so do the zero points:
`Σ(a - p)(b - q) = Σab - qΣa - pΣ(b - q)`, which holds even if the sums wrap.
What is left is what dot and matrix instructions compute.
"""

from __future__ import annotations

import math
from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace
from functools import cache

from tilefit.ir.address import axes_over, only_axes, volume
from tilefit.ir.dtypes import F32, F64, I8, I32, I64, U8, DType
from tilefit.ir.graph import Compute, Graph, Load, Tensor
from tilefit.ir.index import Axis, at_most
from tilefit.ir.patterns.accesses import is_constant
from tilefit.ir.patterns.contraction import match_contraction
from tilefit.ir.reduction import MAX, SUM, Reduce, reduce
from tilefit.ir.scalar import (
    Apply,
    Bound,
    Const,
    Dynamic,
    Scalar,
    Within,
    apply,
    cast,
    const,
    within,
)
from tilefit.ir.term import Term, find, free, rewrite
from tilefit.transforms.inline_views import element_at
from tilefit.transforms.outline import Outliner, rewrite_nodes
from tilefit.transforms.simplify_quantized import BYTES, simplified
from tilefit.transforms.split_axes import split_node

NO_ZERO = const(0, I32)
_EXACT = (I32, I64, F32, F64)  # for the difference of two bytes
_MOST_STEPS = 12


def flipped(byte: Scalar) -> Scalar:
    """A byte of the other signedness, in the same place of its range."""
    return cast(cast(byte, I32) + _shift(byte.dtype), other_byte(byte.dtype))


def other_byte(dtype: DType) -> DType:
    return U8 if dtype is I8 else I8


def _shift(dtype: DType) -> int:
    return 128 if dtype is I8 else -128


@dataclass(frozen=True)
class Levels:
    """`level - zero`, scaled, inside the bounds. `zero` is an i32."""

    level: Scalar
    zero: Scalar = NO_ZERO
    scales: tuple[tuple[str, Scalar], ...] = ()  # each a "mul" or a "div", in order
    bounds: tuple[Bound, ...] = ()

    @property
    def reach(self) -> int | None:
        """The most that a level can differ from the zero point, if that is a level too."""
        dtype = self.level.dtype
        match self.zero:
            case Const(zero) if dtype.lowest <= zero <= dtype.highest:
                return int(max(zero - dtype.lowest, dtype.highest - zero))
            case Apply("cast", (zero,)) if zero.dtype is dtype:
                return 255
        return None

    def as_type(self, dtype: DType) -> Levels:
        if self.level.dtype is dtype:
            return self
        zero = simplified(self.zero + _shift(self.level.dtype))
        return replace(self, level=_flipped_inside(self.level), zero=zero)

    @property
    def padded(self) -> Scalar:
        """The level, which is the zero point outside the bounds."""
        return within(self.bounds, self.level, simplified(cast(self.zero, self.level.dtype)))


def _flipped_inside(level: Scalar) -> Scalar:
    if isinstance(level, Within):
        return within(level.bounds, _flipped_inside(level.value), simplified(flipped(level.fill)))
    return flipped(level)


@dataclass(frozen=True)
class LevelFinder:
    """Looks through producers for a zero point and a scale that `depth` leaves alone."""

    producers: Mapping[Tensor, Compute]
    depth: Collection[Axis]
    fill: float = 0  # the only one that padding may have

    def find(self, value: Scalar, steps: int = _MOST_STEPS) -> Levels | None:
        if value.dtype in BYTES:
            return None if find(Reduce, value) else Levels(value)
        if not steps or value.dtype not in _EXACT:
            return None
        match value:
            case Load(tensor, indices) if node := self.producers.get(tensor):
                if node.is_plain and not find(Reduce, node.body) and not find(Dynamic, value):
                    return self.find(element_at(node, node.body, indices), steps - 1)
            case Apply("cast", (source,)) if source.dtype.is_integer:
                return self.find(source, steps - 1)
            case Apply("sub" | "add" as op, (x, offset)) if self._is_fixed(offset):
                return _less(self.find(x, steps - 1), offset, negate=op == "add")
            case Apply("mul", (x, y)) if value.dtype.is_float:
                x, y = (y, x) if self._is_fixed(x) else (x, y)
                return _scaled(self.find(x, steps - 1), "mul", y) if self._is_fixed(y) else None
            case Apply("div", (x, y)) if value.dtype.is_float and self._is_fixed(y):
                return _scaled(self.find(x, steps - 1), "div", y)
            case Within(bounds, inner, Const(self.fill)):
                return _guarded(self.find(inner, steps - 1), bounds)
        return None

    def _is_fixed(self, value: Scalar) -> bool:
        return value.free.isdisjoint(self.depth) and not find(Reduce, value)


def _less(found: Levels | None, offset: Scalar, *, negate: bool) -> Levels | None:
    if found is None or found != Levels(found.level):
        return None
    zero = simplified(-offset if negate else offset)
    match zero:
        case Const(number) if abs(number) < 256 and number == int(number):
            zero = const(number, I32)
        case Apply("cast", (byte,)) if byte.dtype in BYTES:
            zero = cast(byte, I32)
    return replace(found, zero=zero) if zero.dtype is I32 else None


def _scaled(found: Levels | None, op: str, scale: Scalar) -> Levels | None:
    return found and replace(found, scales=(*found.scales, (op, scale)))


def _guarded(found: Levels | None, bounds: tuple[Bound, ...]) -> Levels | None:
    if found is None or found.reach is None:
        return None
    # The zero point and the scale leave the guard, so it must not be what keeps them in range.
    guarded = frozenset().union(*(free(index) for index, _ in bounds))
    outside = [found.zero, *(scale for _, scale in found.scales)]
    if not all(guarded.isdisjoint(x.free) for x in outside):
        return None
    return replace(found, bounds=(*bounds, *found.bounds))


def use_integer_products(graph: Graph, types: tuple[DType, DType]) -> Graph:
    """`types` are the bytes that the target likes for activations and for weights."""
    producers = {node.result: node for node in graph.nodes if isinstance(node, Compute)}
    to_flip: set[Tensor] = set()

    def visit(node: Compute, outliner: Outliner) -> Compute:
        if len(totals := find(Reduce, node.body)) != 1:
            return node
        (total,) = totals
        if total.reducer is MAX:
            value = _largest(total, producers)
        elif (factors := _factors(total, producers)) and match_contraction(split_node(node)):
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
