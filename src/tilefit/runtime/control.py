"""Runs a function's steps. What runs a graph is the device's business."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np

from tilefit.errors import Error
from tilefit.ir.control import Block, Branch, Call, Measure, Repeat, Step, Tensors, While
from tilefit.ir.graph import Tensor
from tilefit.ir.index import MAX_DYNAMIC_EXTENT, Symbol

Value: TypeAlias = Any  # a NumPy array or one on a device, which is read only to take a step
RunGraph = Callable[[int, Sequence[Value], Mapping[Symbol, int]], Sequence[Value]]


def run_function(body: Block, inputs: Sequence[Value], run_graph: RunGraph) -> list[Value]:
    results = _Activation(run_graph).block(body, inputs)
    # A branch or a loop may hand an array through, and the caller must get its own.
    seen = set(map(id, inputs))
    for position, result in enumerate(results):
        if id(result) in seen:
            results[position] = np.array(result)
        seen.add(id(result))
    return results


def _number(value: Value) -> int:
    return int(np.asarray(value).item())


class _Activation:
    def __init__(self, run_graph: RunGraph) -> None:
        self.run_graph = run_graph
        self.arrays: dict[Tensor, Value] = {}
        self.symbols: dict[Symbol, int] = {}

    def read(self, tensors: Tensors) -> list[Value]:
        return [self.arrays[tensor] for tensor in tensors]

    def bind(self, tensors: Tensors, arrays: Sequence[Value]) -> None:
        for tensor, array in zip(tensors, arrays, strict=True):
            self.arrays[tensor] = array
            for extent, size in zip(tensor.shape, array.shape, strict=True):
                if type(extent) is Symbol:
                    self.symbols[extent] = size

    def block(self, block: Block, arguments: Sequence[Value]) -> list[Value]:
        self.bind(block.parameters, arguments)
        for step in block.steps:
            self.step(step)
        return self.read(block.results)

    def step(self, step: Step) -> None:
        match step:
            case Call(graph, operands, results):
                outputs = self.run_graph(graph, self.read(operands), self.symbols)
                self.arrays.update(zip(results, outputs, strict=True))
            case Measure(source, symbol, place):
                value = self.symbols[symbol] = _number(self.arrays[source])
                if not 0 <= value <= MAX_DYNAMIC_EXTENT:
                    raise Error(f"{place}: {value} is out of range for a size")
            case Branch(condition, then, otherwise, results):
                taken = then if _number(self.arrays[condition]) else otherwise
                self.bind(results, self.block(taken, ()))
            case Repeat(count, counter, initial, body, results):
                values = self.read(initial)
                for self.symbols[counter] in range(_number(self.arrays[count])):  # noqa: B020
                    values = self.block(body, values)
                self.bind(results, values)
            case While(initial, test, body, results):
                goes_on, *values = self.block(test, self.read(initial))
                while _number(goes_on):
                    goes_on, *values = self.block(test, self.block(body, values))
                self.bind(results, values)
