"""Reads a model again with what its later ops have shown about extents, so that all are plain."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import NamedTuple

from tilefit.errors import Error, Location
from tilefit.ir.graph import Tensor
from tilefit.ir.index import Index, Symbol
from tilefit.ir.names import as_declared
from tilefit.ir.term import find
from tilefit.ops.builder import GraphBuilder
from tilefit.ops.program.extents import Precedence

_MOST_READINGS = 4

Tensors = Mapping[str, Tensor]
Read = Callable[[GraphBuilder, Tensors], Tensors]


class Reading(NamedTuple):
    builder: GraphBuilder
    inputs: Tensors
    outputs: Tensors


def _renamed(inputs: Tensors, rename: Callable[[Index], Index]) -> Tensors:
    return {name: Tensor(x.dtype, tuple(map(rename, x.shape))) for name, x in inputs.items()}


class _AllTied(BaseException):  # no failure, so nothing on the way may take it for one
    pass


def _stop_once_tied(builder: GraphBuilder, inputs: Tensors) -> None:
    """When all extents of one name are tied, the rest of this reading would go to waste."""
    symbols = find(Symbol, *(extent for x in inputs.values() for extent in x.shape))
    possible, tied = (
        len(symbols) - len(set(map(as_declared, symbols))),
        builder.ties.parents.maps[0],
    )

    def check() -> None:
        if len(tied) >= possible and all(x in symbols for x in tied):
            raise _AllTied

    if possible:
        builder.before_op = check


def cautious_reading(location: Location, inputs: Tensors, read: Read) -> Reading:
    """It serves every call that the model can, with slower kernels."""
    with GraphBuilder(location) as builder:
        builder.may_guess = False
        return Reading(builder, inputs, read(builder, inputs))


def settled_reading(location: Location, inputs: Tensors, read: Read) -> Reading:
    """Extents of one name become one symbol where an op outside all branches ties them.

    Likewise a broadcast gets the extent of the side that a later op counts on, and a cache gets
    the size of its heads.
    """
    assumed: frozenset[Precedence] = frozenset()
    has_guessed = False
    left = _MOST_READINGS
    while True:
        left -= 1
        with GraphBuilder(location, assumed) as builder:
            builder.has_guessed = has_guessed
            if left == _MOST_READINGS - 1:
                _stop_once_tied(builder, inputs)
            try:
                outputs = read(builder, inputs)
            except _AllTied:  # it happens only once, and does not count
                inputs, has_guessed = _renamed(inputs, builder.ties.settled), builder.has_guessed
                left += 1
                continue
            except Error:  # the model may make sense only if its names are true
                extents = (extent for x in inputs.values() for extent in x.shape)
                if not left or all(as_declared(extent) == extent for extent in extents):
                    raise
                inputs, has_guessed = _renamed(inputs, as_declared), True
                continue
        own, united = set(builder.symbols), builder.ties.settled
        found = {
            (united(winner), united(other))
            for winner, other in assumed | builder.facts.precedences
            if own.isdisjoint(find(Symbol, winner, other))  # another reading numbers them anew
        }
        if not left or (found <= assumed and not builder.ties.parents and not builder.ties.numbers):
            break
        assumed = frozenset(pair for pair in found if pair[0] != pair[1])
        facts, inputs = builder.facts, _renamed(inputs, united)
        has_guessed = builder.has_guessed or not facts.precedences <= facts.certain
    return Reading(builder, inputs, outputs)
