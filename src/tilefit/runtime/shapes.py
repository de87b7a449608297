"""Checks the shapes of a call's arguments, and finds the sizes that follow from their extents."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from itertools import chain
from operator import gt, lt
from typing import Any, NamedTuple, NoReturn

import numpy as np

from tilefit.artifact.abi import given_symbols
from tilefit.errors import Blame, Error
from tilefit.ir.control import Function
from tilefit.ir.dtypes import Array, type_text
from tilefit.ir.evaluation import evaluate
from tilefit.ir.graph import Requirement
from tilefit.ir.index import Index, Symbol
from tilefit.ir.names import as_declared
from tilefit.ir.program import Entry, Port
from tilefit.ir.term import find
from tilefit.system.memory import check_fits
from tilefit.wording import quote

Shapes = Sequence[tuple[int, ...]]


class Extents:
    """It loops only in C, since a decoder has dozens of inputs and new shapes at every call."""

    def __init__(self, function: Function) -> None:
        parameters = function.body.parameters
        self._ranks = [tensor.rank for tensor in parameters]
        extents = [extent for tensor in parameters for extent in tensor.shape]
        # Each extent must equal the first of its name, or a number that follows the given ones.
        self._numbers = [extent for extent in extents if isinstance(extent, int)]
        first: dict[Index, int] = {n: len(extents) + at for at, n in enumerate(self._numbers)}
        self._sources = [first.setdefault(extent, at) for at, extent in enumerate(extents)]
        self._symbols = [first[symbol] for symbol in given_symbols(function)]
        self._least = [symbol.least for symbol in given_symbols(function)]
        self._most = [symbol.most for symbol in given_symbols(function)]
        self._last: tuple[Shapes | None, list[int]] = None, []

    def find(self, shapes: Shapes) -> list[int] | None:
        """The values of the `given_symbols`, if the shapes are right."""
        last, values = self._last
        if shapes == last:
            return values
        if list(map(len, shapes)) != self._ranks:
            return None
        given = list(chain.from_iterable(shapes))
        pick = (given + self._numbers).__getitem__
        values = list(map(pick, self._symbols))
        if list(map(pick, self._sources)) != given:
            return None
        if any(map(lt, values, self._least)) or any(map(gt, values, self._most)):
            return None
        self._last = shapes, values
        return values


def refuse_shapes(ports: Sequence[Port], shapes: Shapes, kept: Sequence[Port] = ()) -> NoReturn:
    """`kept` is the state that earlier calls left."""
    values: dict[Symbol, int] = {}
    source: dict[Symbol, Port] = {}

    def refuse(port: Port, shape: tuple[int, ...], detail: str = "") -> NoReturn:
        wanted, given = port.type_text, type_text(shape, port.dtype)
        kind, advice = ("state", "\n  reset() clears the state") if port in kept else ("input", "")
        problem = f"{kind} {quote(port.name)} must be {wanted}, not {given}"
        raise Blame.EXTENTS.error(problem + detail + advice)

    for port, shape in zip(ports, shapes, strict=True):
        if len(shape) != len(port.shape):
            refuse(port, shape)
        for extent, size in zip(port.shape, shape, strict=True):
            if not isinstance(extent, Symbol):
                if extent != size:
                    refuse(port, shape)
            elif size > extent.most:
                refuse(port, shape, f": {extent} can be at most {extent.most:,}")
            elif size < extent.least:
                refuse(port, shape, f": {extent} must be at least {extent.least:,}")
            elif values.setdefault(extent, size) != size:
                other = quote(source[extent].name)
                refuse(port, shape, f": {as_declared(extent)} is {values[extent]} in {other}")
            else:
                source.setdefault(extent, port)
    raise AssertionError("the shapes are right")


class Sizes(NamedTuple):
    outputs: Shapes
    arena_bytes: int


def resolve_sizes(entry: Entry, extents: Sequence[int]) -> Sizes:
    """What follows from the values of the entry's symbols, once they meet its requirements."""
    values = dict(zip(entry.symbols, extents, strict=True))
    for need in entry.requirements:
        if evaluate(need.violation, values):
            _refuse(need, values)
    shapes = (tuple([evaluate(n, values) for n in tensor.shape]) for tensor in entry.outputs)
    return Sizes(tuple(shapes), evaluate(entry.arena_bytes, values))


def _refuse(need: Requirement, values: Mapping[Symbol, int]) -> NoReturn:
    sizes = ", ".join(f"{symbol} = {values[symbol]}" for symbol in find(Symbol, need.violation))
    problem = need.describe(evaluate(extent, values) for extent in need.extents)
    raise Blame.EXTENTS.error(f"the model cannot run with {sizes or 'these inputs'}\n  {problem}")


def new_result(shape: tuple[int, ...], dtype: np.dtype[Any]) -> Array:
    try:
        check_fits(math.prod(shape) * dtype.itemsize, "a result")
        return np.empty(shape, dtype)
    except (Error, MemoryError, ValueError):
        raise Error(f"there is not enough memory for {type_text(shape, dtype)}") from None
