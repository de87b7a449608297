"""Runs a graph with NumPy. It also folds constants, so views of them cost no copy."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import reduce
from typing import Any

import numpy as np
from numpy.lib.array_utils import byte_bounds
from numpy.lib.stride_tricks import as_strided

from tilefit.errors import Error
from tilefit.ir import index as ix
from tilefit.ir.address import recombine
from tilefit.ir.dtypes import Array
from tilefit.ir.graph import Compute, Graph, Load, Tensor
from tilefit.ir.index import Axis, Index, Symbol
from tilefit.ir.kernel import Register
from tilefit.ir.reduction import SUM, Reduce
from tilefit.ir.scalar import Apply, Checked, Const, Dynamic, IndexValue, Within
from tilefit.ir.term import Term
from tilefit.reference import semantics


def run_graph(graph: Graph, inputs: Sequence[Array]) -> list[Array]:
    arrays = dict(zip(graph.inputs.values(), inputs, strict=True))
    symbols = {
        extent: size
        for tensor, array in arrays.items()
        for extent, size in zip(tensor.shape, array.shape, strict=True)
        if isinstance(extent, Symbol)
    }
    for need in graph.requirements:
        if ix.evaluate(need.violation, symbols):
            raise Error(need.describe(ix.evaluate(extent, symbols) for extent in need.extents))
    last_use = {tensor: node for node in graph.nodes for tensor in node.operands}
    for node in graph.nodes:
        arrays[node.result] = run_node(node, arrays, symbols)
        for tensor in node.operands:
            if last_use[tensor] is node and tensor not in graph.outputs.values():
                arrays.pop(tensor, None)
    return [np.array(arrays[tensor], order="C") for tensor in graph.outputs.values()]


def run_node(node: Compute, arrays: Mapping[Tensor, Array], symbols: Mapping[Symbol, int]) -> Array:
    """The node's result, perhaps as a read-only view of an operand."""
    space = _Space(node.axes, arrays, symbols, np.array(True))
    shape = [ix.evaluate(extent, symbols) for extent in node.result.shape]
    dtype = node.result.dtype.numpy
    with np.errstate(all="ignore"):
        values = space.spread(node.body).astype(dtype, copy=False)
    if node.is_plain:
        return values.reshape(shape)
    result = np.array(space.array(node.base)) if node.base else np.zeros(shape, dtype)
    if values.size:
        result[tuple(space.spread(index) for index in node.indices)] = values
    return result


@dataclass(frozen=True)
class _Space:
    """Evaluates terms at all points at once. Values broadcast to one dimension for each axis."""

    axes: tuple[Axis, ...]
    arrays: Mapping[Tensor, Array]
    symbols: Mapping[Symbol, int]
    active: Array
    known: dict[Term, Array] = field(default_factory=dict)

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(ix.evaluate(axis.extent, self.symbols) for axis in self.axes)

    def array(self, tensor: Tensor) -> Array:
        return self.arrays[tensor] if tensor.data is None else tensor.data

    def spread(self, term: Term | int) -> Array:
        return np.broadcast_to(self[term], self.shape)

    def __getitem__(self, term: Term | int) -> Array:
        if isinstance(term, int):
            return np.array(term)
        if term not in self.known:
            is_index = isinstance(term, ix.Expr)
            self.known[term] = np.asarray(self._index(term) if is_index else self._scalar(term))
        return self.known[term]

    def _index(self, term: Term) -> Any:
        match term:
            case Symbol():
                return self.symbols[term]
            case Axis():
                position = self.axes.index(term)
                trailing = (1,) * (len(self.axes) - 1 - position)
                return np.arange(self.shape[position]).reshape(self.shape[position], *trailing)
            case ix.Sum(items):
                return sum(math.prod((self[a] for a in atoms), start=k) for atoms, k in items)
            case ix.Division(dividend, divisor):
                divide = np.mod if isinstance(term, ix.Mod) else np.floor_divide
                return divide(self[dividend], np.maximum(self[divisor], 1))
            case ix.Min(options) | ix.Max(options):
                pick = np.minimum if isinstance(term, ix.Min) else np.maximum
                return reduce(pick, (self[option] for option in options))
            case Dynamic(value):
                return self[value]
        assert isinstance(term, ix.Broadcast), term
        return ix.evaluate(term, self.symbols)

    def _scalar(self, term: Term) -> Any:
        match term:
            case Const(value, dtype):
                return np.array(value, dtype.numpy)
            case Apply(op, operands, dtype):
                return semantics.apply(op, [self[operand] for operand in operands], dtype)
            case IndexValue(index):
                return self[index]
            case Load():
                return self._load(term).astype(term.dtype.numpy, copy=False)
            case Within(bounds, value, fill):
                inside = reduce(np.logical_and, (self._inside(*bound) for bound in bounds))
                guarded = replace(self, active=self.active & inside, known={})
                return np.where(inside, guarded[value], self[fill])
            case Checked(value, extent, location):
                inside = self._inside(value, extent)
                if np.broadcast_to(self.active & ~inside, self.shape).any():
                    raise Error(f"{location.label}: an index is out of range")
                return np.where(inside, self[value], 0)
        assert isinstance(term, Reduce), term
        return self._reduce(term)

    def _inside(self, index: Term | int, extent: Index) -> Array:
        return (self[index] >= 0) & (self[index] < self[extent])

    def _load(self, access: Load) -> Array:
        array = self.array(access.tensor)
        if array.size == 0 or 0 in self.shape:
            return np.zeros((), array.dtype)
        view = self._strided_view(array, access.indices)
        if view is not None:
            return view
        # Only points that a guard turns off can be out of range.
        limits = zip(access.indices, array.shape, strict=True)
        return np.asarray(array[tuple(np.clip(self[index], 0, n - 1) for index, n in limits)])

    def _strided_view(self, array: Array, indices: Sequence[Index]) -> Array | None:
        steps = zip(indices, array.strides, strict=True)
        offsets = ix.by_variable(recombine(ix.total(index * stride for index, stride in steps)))
        start = ix.evaluate(offsets.pop((), 0), self.symbols)
        strides = [ix.evaluate(offsets.pop((axis,), 0), self.symbols) for axis in self.axes]
        if offsets:
            return None
        shape = [
            extent if stride else 1 for extent, stride in zip(self.shape, strides, strict=True)
        ]
        view = as_strided(as_strided(array, (2,), (start,))[1:], shape, strides, writeable=False)
        (low, high), (least, most) = byte_bounds(view), byte_bounds(array)
        return view if least <= low and high <= most else None

    def _reduce(self, term: Reduce) -> Array:
        inner = replace(self, axes=term.axes + self.axes, known={})
        rank = len(term.axes)
        # Keep extent 1 along the axes that the result does not depend on.
        outer = [n if a in term.free else 1 for a, n in zip(self.axes, self.shape, strict=True)]
        shape = [*inner.shape[:rank], *outer]
        if 0 in inner.shape:
            return self[term.identities[term.pick]]
        first = term.values[0]
        if term.reducer is SUM and isinstance(first, Apply) and first.op == "mul":
            return _sum_of_products([inner[factor] for factor in first.operands], shape, rank)
        flat = (math.prod(shape[:rank]), *shape[rank:])
        state = [np.broadcast_to(inner[value], shape).reshape(flat) for value in term.values]
        return np.asarray(self._halve(term, state)[term.pick][0])

    def _halve(self, term: Reduce, state: list[Array]) -> list[Array]:
        """Combine along the first dimension, in pairs, with the reducer's own expression."""
        left, right = (
            tuple(Register(f"{side}{n}", value.dtype, 1) for n, value in enumerate(term.values))
            for side in "ab"
        )
        combined = term.reducer.combine(left, right)
        while half := len(state[0]) // 2:
            known: dict[Term, Array] = {}
            for a, b, values in zip(left, right, state, strict=True):
                known |= {a: values[:half], b: values[half : 2 * half]}
            pairs = replace(self, known=known)
            parts = zip(combined, state, strict=True)
            state = [np.concatenate([pairs[both], values[2 * half :]]) for both, values in parts]
        return state


def _sum_of_products(factors: list[Array], shape: list[int], rank: int) -> Array:
    """Sum over the first `rank` dimensions without forming the product, which can be huge."""
    arguments: list[Any] = []
    for factor in factors:
        own = (1,) * (len(shape) - factor.ndim) + factor.shape
        factor = np.broadcast_to(factor, (*shape[:rank], *own[rank:]))
        arguments += [factor.squeeze(), [d for d, n in enumerate(factor.shape) if n != 1]]
    kept = [d for d in range(rank, len(shape)) if any(d in dims for dims in arguments[1::2])]
    total = np.asarray(np.einsum(*arguments, kept, optimize=True), factors[0].dtype)
    return total.reshape([shape[d] if d in kept else 1 for d in range(rank, len(shape))])
