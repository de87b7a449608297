"""Finds the uninitialised tensors whose elements can reach a result. They read as zero.

Each tensor gets a mask of the elements that such a value reaches. A product with a constant zero
stops it, and so does overwriting. A mask that varies is computed, at typical sizes, by the
interpreter. A warning should be certain, so what cannot be told counts as initialised: what a loop
or a branch yields, and what is written at places that come from data.
"""

from __future__ import annotations

import warnings
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from functools import reduce

import numpy as np

from tilefit.errors import Location
from tilefit.frontends.known_values import KnownValues
from tilefit.ir.address import points
from tilefit.ir.dtypes import BOOL, Array
from tilefit.ir.graph import Compute, Load, Node, Tensor, needed_by
from tilefit.ir.index import TYPICAL_EXTENTS, evaluate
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
    for position, node in enumerate(nodes):
        made = sources.get(node.result)
        if made and (reader := _Trace(node, known).first_reader(nodes[position + 1 :], results)):
            place = reader.origins[0] if reader.origins else made
            message = (
                f"it reads the uninitialised tensor from {made.label}, and that reaches a result; "
                "the tensor reads as zero"
            )
            warnings.warn(str(place.error(message)), stacklevel=2)


def _either(masks: Iterable[Scalar]) -> Scalar:
    distinct = dict.fromkeys(mask for mask in masks if mask is not _NONE)
    return _ALL if _ALL in distinct else reduce(Scalar.__or__, distinct or [_NONE])


def _filled(mask: Tensor, value: bool) -> Array:
    return np.broadcast_to(value, [evaluate(extent, TYPICAL_EXTENTS) for extent in mask.shape])


class _Trace:
    """Follows the result of one node."""

    def __init__(self, source: Node, known: KnownValues) -> None:
        self.source, self.known = source, known
        self.masks: dict[Tensor, Tensor | None] = {source.result: None}  # None is every element
        self.arrays: dict[Tensor, Array] = {}  # the masks' values
        self.done: dict[Scalar, Scalar] = {}

    def first_reader(self, nodes: Sequence[Node], results: Sequence[Tensor]) -> Node | None:
        """The node that takes the source on its way to a result."""
        readers = {self.source.result: self.source}
        for node in nodes:
            reached = next((tensor for tensor in node.operands if tensor in self.masks), None)
            if reached and self._visit(node):
                readers[node.result] = node if reached is self.source.result else readers[reached]
        return next((readers[result] for result in results if result in readers), None)

    def _visit(self, node: Node) -> bool:
        """Whether any element of the result is reached."""
        if isinstance(node, Compute):
            body = self._mask(node.body)
            if not (isinstance(body, Const) and node.is_plain):
                return self._compute_mask(node, body)
            is_reached = body is _ALL
        else:
            # A scatter may overwrite just what its base was missing.
            sources = node.operands[1:] if isinstance(node, Scatter) else node.operands
            is_reached = any(tensor in self.masks for tensor in sources)
        if is_reached:
            self.masks[node.result] = None
        return is_reached

    def _compute_mask(self, node: Compute, body: Scalar) -> bool:
        reduced = [axis for total in find(Reduce, body) for axis in total.axes]
        if points((*node.axes, *reduced)) > _MOST_POINTS or find(Dynamic, body):
            return False
        mask, base = Tensor(BOOL, node.result.shape), None
        if not node.is_plain:
            base = self.masks.get(node.base) if node.base else None
            if base is None:
                base = replace(mask)
                self.arrays[base] = _filled(base, node.base in self.masks)
        masking = replace(node, result=mask, body=body, base=base)
        array = run_node(masking, self.arrays, TYPICAL_EXTENTS)
        if not np.any(array):
            return False
        self.arrays[mask], self.masks[node.result] = array, None if np.all(array) else mask
        return True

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
            case Apply(_, operands):
                return _either(map(self._mask, operands))
            case Reduce(_, axes, operands):
                either = _either(map(self._mask, operands))
                return either if isinstance(either, Const) else Reduce(MAX, axes, (either,), 0)
        return _NONE

    def _is_zero(self, value: Scalar) -> bool:
        if self._mask(value) is not _NONE:
            return False
        array = self.known.array(value.tensor) if isinstance(value, Load) else None
        return self.known.is_zero(value) if array is None else not array.any()
