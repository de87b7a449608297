"""Finds the uninitialised tensors whose elements can reach a result. They read as zero.

Each tensor gets a mask of the elements that such a value reaches. A product with a constant zero
stops it, and so does overwriting. A mask that varies is computed, at typical sizes, by the
interpreter. What a loop or a branch yields counts as initialised.
"""

from __future__ import annotations

import warnings
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import reduce

import numpy as np

from tilefit.errors import Location
from tilefit.frontends.known_values import KnownValues
from tilefit.ir.address import points
from tilefit.ir.dtypes import BOOL, Array
from tilefit.ir.graph import Compute, Load, Node, Tensor, needed_by
from tilefit.ir.index import TYPICAL_EXTENTS
from tilefit.ir.reduction import MAX, Reduce
from tilefit.ir.scalar import Apply, Const, Dynamic, Scalar, Within, const, select, within
from tilefit.ir.serial import Scatter
from tilefit.ir.term import find
from tilefit.ops.builder import GraphBuilder
from tilefit.reference.interpreter import run_node

_NONE, _ALL = const(False, BOOL), const(True, BOOL)
_MOST_POINTS = 1 << 28


def warn_of_uninitialized(
    builder: GraphBuilder,
    known: KnownValues,
    sources: Mapping[Tensor, Location],
    results: Sequence[Tensor],
) -> None:
    nodes = needed_by(results, list(builder.producers.values()))
    for source in (node.result for node in nodes if node.result in sources):
        if reader := _Trace(source, known).first_reader(nodes, results):
            made = sources[source]
            problem = (
                f"it reads the uninitialised tensor from {made.label}, and that reaches a result"
            )
            place = reader.origins[0] if reader.origins else made
            warnings.warn(str(place.error(f"{problem}; the tensor reads as zero")), stacklevel=2)


class _Trace:
    def __init__(self, source: Tensor, known: KnownValues) -> None:
        self.source, self.known = source, known
        self.masks: dict[Tensor, Tensor | None] = {source: None}  # None stands for every element
        self.arrays: dict[Tensor, Array] = {}
        self.done: dict[Scalar, Scalar] = {}

    def first_reader(self, nodes: Sequence[Node], results: Sequence[Tensor]) -> Node | None:
        readers: dict[Tensor, Node] = {}
        for node in nodes:
            reached = [tensor for tensor in node.operands if tensor in self.masks]
            if node.result is self.source:
                readers[node.result] = node
            elif reached and self._visit(node):
                readers[node.result] = node if reached[0] is self.source else readers[reached[0]]
        return next((readers[result] for result in results if result in readers), None)

    def _visit(self, node: Node) -> bool:
        """Whether any element of the result is reached."""
        body: Scalar
        if isinstance(node, Scatter):  # it may overwrite just what was missing
            reaches = any(tensor in self.masks for tensor in node.operands[1:])
            body = _ALL if reaches else _NONE
        else:
            body = self._mask(node.body) if isinstance(node, Compute) and node.is_plain else _ALL
        if isinstance(node, Compute) and not isinstance(body, Const):
            reduced = [axis for total in find(Reduce, body) for axis in total.axes]
            if points((*node.axes, *reduced)) <= _MOST_POINTS and not find(Dynamic, body):
                mask = Tensor(BOOL, node.result.shape)
                array = run_node(
                    replace(node, result=mask, body=body), self.arrays, TYPICAL_EXTENTS
                )
                if not np.any(array):
                    return False
                self.arrays[mask], self.masks[node.result] = array, None if np.all(array) else mask
                return True
            body = _NONE  # it cannot be told, and a warning should be certain
        if body is _ALL:
            self.masks[node.result] = None
        return body is _ALL

    def _mask(self, value: Scalar) -> Scalar:
        if value not in self.done:
            self.done[value] = self._find_mask(value)
        return self.done[value]

    def _find_mask(self, value: Scalar) -> Scalar:
        match value:
            case Load(tensor, indices) if tensor in self.masks:
                mask = self.masks[tensor]
                return _ALL if mask is None else mask[indices]
            case Within(bounds, inside, fill):
                return within(bounds, self._mask(inside), self._mask(fill))
            case Apply("select", (condition, first, second)) if not find(Load, condition):
                masks = self._mask(first), self._mask(second)
                return masks[0] if masks[0] is masks[1] else select(condition, *masks)
            case Apply("mul", operands) if any(self._is_zero(x) for x in operands):
                return _NONE
            case Apply(_, operands) | Reduce(_, _, operands):
                masks_ = {
                    self._mask(operand): None
                    for operand in operands
                    if self._mask(operand) is not _NONE
                }
                either = _ALL if _ALL in masks_ else reduce(Scalar.__or__, masks_ or [_NONE])
                is_spread = isinstance(value, Reduce) and not isinstance(either, Const)
                return (
                    Reduce(MAX, value.axes, (either,), 0)
                    if isinstance(value, Reduce) and is_spread
                    else either
                )
        return _NONE

    def _is_zero(self, value: Scalar) -> bool:
        if self._mask(value) is not _NONE:
            return False
        array = self.known.array(value.tensor) if isinstance(value, Load) else None
        return self.known.is_zero(value) if array is None else not array.any()
