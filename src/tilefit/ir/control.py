"""Functions: straight-line graphs, joined by the steps for which the host must read a value.

A function without control flow is one `Call`. Binding a tensor also binds the symbols that are its
extents, which is how a loop carries a tensor that grows.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TypeAlias

from tilefit.ir.graph import Graph, Tensor
from tilefit.ir.index import Symbol

Tensors: TypeAlias = tuple[Tensor, ...]


@dataclass(frozen=True)
class Block:
    parameters: Tensors
    steps: Sequence[Step]
    results: Tensors


@dataclass(frozen=True)
class Call:
    """Runs one of the module's graphs."""

    graph: int
    operands: Tensors
    results: Tensors


@dataclass(frozen=True)
class Measure:
    """Makes the value of a one-element integer tensor an extent."""

    source: Tensor
    symbol: Symbol
    place: str  # for the message, if the value is no extent


@dataclass(frozen=True)
class Branch:
    condition: Tensor
    then: Block
    otherwise: Block
    results: Tensors


@dataclass(frozen=True)
class Repeat:
    """Runs `body` on its own results, with `counter` from 0 to below `count`."""

    count: Tensor
    counter: Symbol
    initial: Tensors
    body: Block
    results: Tensors


@dataclass(frozen=True)
class While:
    """`test` gives a condition, then values. They go to `body`, or out once it is false."""

    initial: Tensors
    test: Block
    body: Block
    results: Tensors


Step: TypeAlias = Call | Measure | Branch | Repeat | While


@dataclass(frozen=True)
class Function:
    names: tuple[str, ...]
    input_names: tuple[str, ...]
    output_names: tuple[str, ...]
    body: Block
    scalar_outputs: tuple[str, ...] = ()  # those that the source declares as plain numbers


@dataclass(frozen=True)
class Unit:
    """All that a front end makes of a model."""

    functions: list[Function]
    graphs: list[Graph]
