"""Interprets a function, for GPUs and the reference. What runs a graph is the device's business."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from itertools import count
from typing import Any, TypeAlias

import numpy as np

from tilefit.errors import Error
from tilefit.ir import semantics
from tilefit.ir.control import (
    CARRIED,
    Block,
    Branch,
    Call,
    Measure,
    Number,
    Repeat,
    Step,
    Tensors,
    While,
)
from tilefit.ir.dtypes import Array
from tilefit.ir.evaluation import evaluate
from tilefit.ir.graph import Load, Tensor
from tilefit.ir.index import MAX_DYNAMIC_EXTENT, Symbol
from tilefit.ir.scalar import Apply, Const, IndexValue, Scalar
from tilefit.ir.term import find

Value: TypeAlias = Any  # a NumPy array or one on a device, which is read only to take a step
Run: TypeAlias = Callable[[Sequence[Value], Mapping[Symbol, int]], Sequence[Value]]
Fetch: TypeAlias = Callable[[Value], Array]  # for a condition, a count or a size
RunGraph: TypeAlias = Callable[[int, Sequence[Value], Mapping[Symbol, int]], Sequence[Value]]


def run_function(
    body: Block, inputs: Sequence[Value], run_graph: RunGraph, fetch: Fetch = np.asarray
) -> list[Value]:
    results = _Interpreter(run_graph, fetch).block(body, inputs)
    # Before `transforms.donate`, a branch or a loop may hand an array through.
    seen = set(map(id, inputs))
    for position, result in enumerate(results):
        if id(result) in seen and isinstance(result, np.ndarray):
            results[position] = np.array(result)
        seen.add(id(result))
    return results


def extent_error(place: str, value: int) -> Error:
    return Error(f"{place}: {value} is out of range for a size")


class _Interpreter:
    def __init__(self, run_graph: RunGraph, fetch: Fetch) -> None:
        self._run_graph, self._fetch = run_graph, fetch
        self._values: dict[Tensor, Value] = {}
        self._symbols: dict[Symbol, int] = {}
        self._deaths: dict[Block, dict[int, list[Tensor]]] = {}

    def _read(self, tensors: Tensors) -> list[Value]:
        return [self._values[tensor] for tensor in tensors]

    def _number(self, number: Number) -> int:
        if isinstance(number, Tensor):
            return int(self._fetch(self._values[number]).item())
        if isinstance(number, Scalar):
            return int(self._formula(number))
        return evaluate(number, self._symbols)

    def _formula(self, formula: Scalar) -> Array:
        values: dict[Scalar, Array] = {}
        for term in find(Scalar, formula):
            match term:
                case Const(value, dtype):
                    values[term] = np.array(value, dtype.numpy)
                case IndexValue(index):  # it wraps around, as in a kernel
                    wrapped = evaluate(index, self._symbols) % 2**64
                    values[term] = np.array(wrapped, np.uint64).astype(np.int64)
                case Load(tensor):
                    values[term] = self._fetch(self._values[tensor]).reshape(())
                case Apply(op, operands, dtype):
                    values[term] = semantics.apply(op, [values[x] for x in operands], dtype)
        return values[formula]

    def _bind(self, tensors: Tensors, values: Sequence[Value]) -> None:
        for tensor, value in zip(tensors, values, strict=True):
            self._values[tensor] = value
            for extent, size in zip(tensor.shape, value.shape, strict=True):
                if isinstance(extent, Symbol):
                    self._assign(extent, size, CARRIED)

    def _assign(self, symbol: Symbol, value: int, place: str) -> None:
        if not symbol.admits(value):
            raise extent_error(place, value)
        self._symbols[symbol] = value

    def block(self, block: Block, arguments: Sequence[Value]) -> list[Value]:
        if block not in self._deaths:
            self._deaths[block] = block.deaths()
        deaths = self._deaths[block]
        self._bind(block.parameters, arguments)
        for number, step in enumerate(block.steps):
            self._bind(step.results, self._step(step))
            for tensor in deaths[number]:
                del self._values[tensor]
        results = self._read(block.results)
        for tensor in deaths[len(block.steps)]:
            del self._values[tensor]
        return results

    def _step(self, step: Step) -> Sequence[Value]:
        match step:
            case Call(graph, operands):
                return self._run_graph(graph, self._read(operands), self._symbols)
            case Measure(source, symbol, place):
                self._assign(symbol, self._number(source), place)
                return ()
            case Branch(condition, then, otherwise):
                return self.block(then if self._number(condition) else otherwise, ())
        return self._loop(step)

    def _loop(self, loop: Repeat | While) -> Sequence[Value]:
        values = self._read(loop.initial)
        for number in range(self._number(loop.count)) if isinstance(loop, Repeat) else count():
            self._symbols[loop.counter] = number & MAX_DYNAMIC_EXTENT
            if isinstance(loop, While):
                goes_on, *values = self.block(loop.test, values)
                if not self._fetch(goes_on).item():
                    break
            for call in () if number else loop.prologue:
                self._bind(call.results, self._step(call))
            values = self.block(loop.body, values)
        return values
