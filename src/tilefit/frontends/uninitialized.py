"""Finds the uninitialised tensors whose elements can reach a result. They read as zero.

Each tensor gets a mask of the elements that such a value reaches. A product with a constant zero
stops it, and so does overwriting. A mask that varies is computed, at typical sizes, by the
interpreter. A warning should be certain, so what cannot be told counts as initialised: what a loop
may fill bit by bit, and what is written at places that come from data.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence, Set
from contextlib import contextmanager
from contextvars import ContextVar
from copy import copy
from dataclasses import replace
from functools import partial, reduce
from itertools import zip_longest
from typing import NamedTuple, TypeAlias

import numpy as np

from tilefit.errors import Location, warn
from tilefit.frontends.known_values import KnownValues
from tilefit.interpreter.evaluate import run_node
from tilefit.ir.address import points
from tilefit.ir.control import Block, Branch, Repeat, Step, While
from tilefit.ir.dtypes import BOOL, Array
from tilefit.ir.evaluation import TYPICAL_EXTENTS, evaluate
from tilefit.ir.graph import Compute, Load, Node, Tensor, needed_by
from tilefit.ir.index import Symbol
from tilefit.ir.reduction import MAX, Reduce
from tilefit.ir.scalar import Apply, Const, Dynamic, Scalar, Within, const, select, within
from tilefit.ir.serial import Scatter
from tilefit.ir.term import find
from tilefit.ops.builder import GraphBuilder
from tilefit.ops.program.cut import OpenBlock

_NONE, _ALL = const(False, BOOL), const(True, BOOL)
_MOST_POINTS = 1 << 28
_MOST_ROUNDS = 4


class Finding(NamedTuple):
    """What becomes of the elements of one uninitialised tensor."""

    made: Location
    reaches_a_result: bool
    readers: list[Location]  # through which they do
    cancellers: list[Location]  # which multiply them by zero


_findings: ContextVar[list[Finding]] = ContextVar("findings")


@contextmanager
def collecting_findings() -> Iterator[list[Finding]]:
    """Of the models that are read meanwhile, with the reads that deserve no warning."""
    token = _findings.set([])
    try:
        yield _findings.get()
    finally:
        _findings.reset(token)


def warn_of_uninitialized(
    builder: GraphBuilder,
    known: KnownValues,
    sources: Mapping[Tensor, Location],
    results: Sequence[Tensor],
) -> None:
    whole = OpenBlock((), builder.steps, tuple(results), builder.basic_blocks)
    nodes = needed_by(_passed_on(whole), list(builder.producers.values())) if sources else []
    order = {node: position for position, node in enumerate(nodes)}

    def places(some: Set[Node]) -> list[Location]:
        in_order = sorted(some, key=order.__getitem__)
        return list(dict.fromkeys(node.origins[0] for node in in_order if node.origins))

    for node in (node for node in nodes if node.result in sources):
        trace, made = _Trace(node, known, order.keys()), sources[node.result]
        trace.block(whole, [])
        readers = {reader for result in results for reader in trace.readers.get(result, ())}
        finding = Finding(made, bool(readers), places(readers - {node}), places(trace.cancellers))
        _findings.get([]).append(finding)
        if readers:
            message = (
                f"it reads the uninitialised tensor from {made.label}, and that reaches a result; "
                "the tensor reads as zero"
            )
            warn(str([*finding.readers, made][0].error(message)))


def _passed_on(block: Block) -> Iterator[Tensor]:
    """The tensors that leave a block, or enter one, at any depth."""
    yield from block.results
    for step in block.steps:
        match step:
            case Branch(_, then, otherwise):
                yield from (*_passed_on(then), *_passed_on(otherwise))
            case Repeat(_, _, initial, body):
                yield from (*initial, *_passed_on(body))
            case While(_, initial, test, body):
                yield from (*initial, *_passed_on(test), *_passed_on(body))


def _either(masks: Iterable[Scalar]) -> Scalar:
    distinct = dict.fromkeys(mask for mask in masks if mask is not _NONE)
    return _ALL if _ALL in distinct else reduce(Scalar.__or__, distinct or [_NONE])


def _filled(mask: Tensor, value: bool) -> Array:
    return np.broadcast_to(value, [evaluate(extent, TYPICAL_EXTENTS) for extent in mask.shape])


class _Reach(NamedTuple):
    """How the source reaches a tensor. Among `readers` it stands for itself, not yet read."""

    mask: Tensor | None
    readers: frozenset[Node]


_Reaches: TypeAlias = Sequence[_Reach | None]


class _Trace:
    """Follows the result of one node."""

    def __init__(self, source: Node, known: KnownValues, needed: Set[Node]) -> None:
        self.source, self.known, self.needed = source, known, needed
        self.masks: dict[Tensor, Tensor | None] = {}  # None is every element
        self.readers: dict[Tensor, frozenset[Node]] = {}
        self.arrays: dict[Tensor, Array] = {}  # the masks' values
        self.done: dict[Scalar, Scalar] = {}
        self.counters: set[Symbol] = set()
        self.cancellers: set[Node] = set()

    def block(self, block: Block, arguments: _Reaches) -> _Reaches:
        assert isinstance(block, OpenBlock)
        self._bind(block.parameters, arguments)
        for run, step in zip_longest(block.basic_blocks, block.steps):
            for node in run.nodes:
                if node is self.source:
                    self._bind([node.result], [_Reach(None, frozenset([node]))])
                elif self.masks and node in self.needed:
                    self._follow(node)
            self._step(step)
        return self._reaches(block.results)

    def _reaches(self, tensors: Sequence[Tensor]) -> _Reaches:
        return [
            _Reach(self.masks[x], self.readers[x]) if x in self.masks else None for x in tensors
        ]

    def _bind(self, tensors: Sequence[Tensor], reaches: _Reaches) -> None:
        self.done = {}
        for tensor, reach in zip(tensors, reaches, strict=True):
            if reach and (reach.mask is None or reach.mask.shape == tensor.shape):
                self.masks[tensor], self.readers[tensor] = reach

    def _step(self, step: Step | None) -> None:
        match step:
            case Branch(_, then, otherwise, results):
                sides = zip(self.block(then, []), self.block(otherwise, []), strict=True)
                self._bind(results, [first or second for first, second in sides])
            case Repeat(_, counter, initial, body, results):
                self.counters.add(counter)
                self._bind(results, self._settled(initial, partial(self.block, body)))
            case While(_, initial, test, body, results):
                last = self._settled(initial, lambda x: self.block(body, self.block(test, x)[1:]))
                self._bind(results, self.block(test, last)[1:])

    def _settled(
        self, initial: Sequence[Tensor], run_round: Callable[[_Reaches], _Reaches]
    ) -> _Reaches:
        """The carried tensors that are wholly reached, once further rounds change nothing."""
        carried, outside = self._reaches(initial), (self.masks, self.readers)
        for _ in range(_MOST_ROUNDS):
            self.masks, self.readers = dict(outside[0]), dict(outside[1])
            after = [x if x and x.mask is None else None for x in run_round(carried)]
            self.masks, self.readers = outside
            if after == carried:
                return after
            carried = after
        return [None] * len(carried)

    def _follow(self, node: Node) -> None:
        reached = [tensor for tensor in node.operands if tensor in self.masks]
        if reached and isinstance(node, Compute) and self._cancels(node):
            self.cancellers.add(node)
        if not reached or not self._visit(node):
            return
        if len({self.readers[tensor] for tensor in reached}) > 1:
            reached = [tensor for tensor in reached if self._passes(node, tensor)]
        readers = (reader for tensor in reached for reader in self.readers[tensor])
        self.readers[node.result] = frozenset(node if x is self.source else x for x in readers)

    def _cancels(self, node: Compute) -> bool:
        products = (x for x in find(Apply, node.body) if self._mask(x) is _NONE)
        return any(self._mask(x) is not _NONE for each in products for x in each.operands)

    def _passes(self, node: Node, operand: Tensor) -> bool:
        """Whether the node's result would be reached through this operand alone."""
        alone = copy(self)
        alone.masks, alone.done = {operand: self.masks[operand]}, {}
        return alone._visit(node)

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
        if self.counters and self.counters.intersection(find(Symbol, body, *node.indices)):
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
