"""Makes an input and the result that replaces it into state.

State that grows by concatenation is stored with that axis first. The old elements then keep their
addresses, so a call writes only the new ones.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import TypeVar

from tilefit.ir.address import axes_over
from tilefit.ir.control import Block, Branch, State
from tilefit.ir.graph import Compute, Node, Tensor, plain_compute
from tilefit.ir.index import Index, Symbol
from tilefit.ir.names import as_declared
from tilefit.ir.term import find
from tilefit.ops.cut import OpenBlock

T = TypeVar("T")
Order = Sequence[int]


def _permuted(items: Sequence[T], order: Order) -> tuple[T, ...]:
    return tuple(items[axis] for axis in order)


def _transposing(result: Tensor, source: Tensor, order: Order) -> Compute:
    return plain_compute(result, source[_permuted(axes_over("i", result.shape), order)], ())


def _inverse(order: Order) -> list[int]:
    return [order.index(axis) for axis in range(len(order))]


def _branch_of(block: Block, tensor: Tensor) -> Branch | None:
    branches = (step for step in block.steps if isinstance(step, Branch))
    return next((branch for branch in branches if tensor in branch.results), None)


@dataclass(frozen=True)
class Carried:
    """`old` is the input, as the model has it. `fixed` are the extents of the other inputs."""

    old: Tensor
    fixed: Collection[Index]
    producers: Mapping[Tensor, Node]
    fresh: Callable[[], Symbol]

    def best_layout(self, block: Block, new: Tensor) -> State:
        axes = range(self.old.rank)
        growing = (
            axis
            for tensor in self._sources(block, new)
            if (node := self.producers.get(tensor)) and node.base
            for axis, before, after in zip(axes, self.old.shape, tensor.shape, strict=True)
            if before != after and before in find(Symbol, after)
        )
        first = next(growing, 0)
        return State(self.old.dtype, tuple(sorted(axes, key=lambda axis: axis != first)))

    def _sources(self, block: Block, tensor: Tensor) -> Iterator[Tensor]:
        yield tensor
        if branch := _branch_of(block, tensor):
            for side in (branch.then, branch.otherwise):
                yield from self._sources(side, side.results[branch.results.index(tensor)])

    def store(self, body: OpenBlock, new: Tensor, order: Order) -> tuple[Tensor, Tensor]:
        """The parameter and the result, with their axes in that order."""
        parameter = self.old
        if list(order) != sorted(order):
            parameter = Tensor(self.old.dtype, _permuted(self.old.shape, order))
            body.runs[0].nodes.insert(0, _transposing(self.old, parameter, order))
        return parameter, self._stored(body, new, parameter, order)

    def _is_placeholder(self, tensor: Tensor) -> bool:
        """No call could take it as state. Exporters give one where a branch changes nothing."""
        pairs = zip(self.old.shape, tensor.shape, strict=True)
        return any(
            m == 0 != n and (isinstance(n, int) or as_declared(n) in self.fixed) for n, m in pairs
        )

    def _stored(self, block: Block, tensor: Tensor, parameter: Tensor, order: Order) -> Tensor:
        assert isinstance(block, OpenBlock)
        if tensor is self.old or self._is_placeholder(tensor):
            return parameter
        if branch := _branch_of(block, tensor):
            position, sides = branch.results.index(tensor), (branch.then, branch.otherwise)
            new = [self._stored(side, side.results[position], parameter, order) for side in sides]
            extents = zip(new[0].shape, new[1].shape, strict=True)
            result = Tensor(tensor.dtype, tuple(n if n == m else self.fresh() for n, m in extents))
            then, otherwise = (
                replace(side, results=(*side.results, x))
                for side, x in zip(sides, new, strict=True)
            )
            wider = Branch(branch.condition, then, otherwise, (*branch.results, result))
            block.steps[block.steps.index(branch)] = wider
            return result
        if parameter is self.old:
            return tensor
        result = Tensor(tensor.dtype, _permuted(tensor.shape, order))
        if not any(self._permute_pieces(run.nodes, tensor, result, order) for run in block.runs):
            block.runs[-1].nodes.append(_transposing(result, tensor, _inverse(order)))
        return result

    def _permute_pieces(self, nodes: list[Node], whole: Tensor, new: Tensor, order: Order) -> bool:
        """If a concatenation among `nodes` gives `whole`, it gives `new`, and `whole` is a view."""
        pieces: list[Compute] = []
        wanted: Tensor | None = whole
        while wanted and isinstance(node := self.producers.get(wanted), Compute) and node in nodes:
            pieces.append(node)
            wanted = node.base
        if wanted or len(pieces) < 2:
            return False
        nodes.insert(nodes.index(pieces[0]) + 1, _transposing(whole, new, order))
        for piece in pieces:
            base, indices = piece.base and replace(new), _permuted(piece.indices, order)
            nodes[nodes.index(piece)] = replace(piece, result=new, indices=indices, base=base)
            new = base or new
        return True
