"""Runs a function's steps. What runs a graph is the device's business."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from operator import itemgetter
from typing import Any, TypeAlias

import numpy as np

from tilefit.errors import Error
from tilefit.ir.control import Block, Branch, Call, Measure, Repeat, Step, Tensors, While
from tilefit.ir.index import MAX_DYNAMIC_EXTENT, Symbol

Value: TypeAlias = Any  # a NumPy array or one on a device, which is read only to take a step
Known: TypeAlias = dict[Any, Any]  # the value of each tensor and symbol so far
RunGraph = Callable[[int, Sequence[Value], Mapping[Symbol, int]], Sequence[Value]]
Run = Callable[[Sequence[Value], Known], Sequence[Value]]


def run_function(body: Block, inputs: Sequence[Value], run_graph: RunGraph) -> list[Value]:
    return prepare_function(body, lambda number: partial(run_graph, number))(inputs)


def prepare_function(
    body: Block, graph: Callable[[int], Run]
) -> Callable[[Sequence[Value]], list[Value]]:
    """The steps are looked at once, since a round of a loop may take only microseconds."""
    block = _block(body, graph)

    def run(inputs: Sequence[Value]) -> list[Value]:
        results = list(block(inputs, {}))
        # A branch or a loop may hand an array through, and the caller must get its own.
        seen = set(map(id, inputs))
        for position, result in enumerate(results):
            if id(result) in seen:
                results[position] = np.array(result)
            seen.add(id(result))
        return results

    return run


def _number(value: Value) -> int:
    return int(np.asarray(value).item())


def _reader(tensors: Tensors) -> Callable[[Known], Sequence[Value]]:
    return itemgetter(*tensors) if len(tensors) > 1 else lambda known: [known[x] for x in tensors]


def _binder(tensors: Tensors) -> Callable[[Sequence[Value], Known], None]:
    places = {
        extent: (extent, position, dimension)
        for position, tensor in enumerate(tensors)
        for dimension, extent in enumerate(tensor.shape)
        if type(extent) is Symbol
    }.values()

    def bind(arrays: Sequence[Value], known: Known) -> None:
        known.update(zip(tensors, arrays))  # noqa: B905  (checking costs as much again)
        for symbol, position, dimension in places:
            known[symbol] = arrays[position].shape[dimension]

    return bind


def _block(block: Block, graph: Callable[[int], Run]) -> Run:
    bind, results = _binder(block.parameters), _reader(block.results)
    steps = [_step(step, graph) for step in block.steps]

    def run(arguments: Sequence[Value], known: Known) -> Sequence[Value]:
        bind(arguments, known)
        for step in steps:
            step(known)
        return results(known)

    return run


def _step(step: Step, graph: Callable[[int], Run]) -> Callable[[Known], None]:
    match step:
        case Call(number, operands, results):
            run, read = graph(number), _reader(operands)
            return lambda known: known.update(zip(results, run(read(known), known)))  # noqa: B905
        case Measure():
            return partial(_measure, step)
        case Branch(condition, then, otherwise, results):
            sides, bind = (_block(otherwise, graph), _block(then, graph)), _binder(results)
            return lambda known: bind(sides[bool(_number(known[condition]))]((), known), known)
        case Repeat():
            return partial(_repeat, step, _block(step.body, graph), _binder(step.results))
        case While():
            blocks = _block(step.test, graph), _block(step.body, graph)
            return partial(_while, step, *blocks, _binder(step.results))


def _measure(step: Measure, known: Known) -> None:
    value = known[step.symbol] = _number(known[step.source])
    if not 0 <= value <= MAX_DYNAMIC_EXTENT:
        raise Error(f"{step.place}: {value} is out of range for a size")


def _repeat(step: Repeat, body: Run, bind: Callable[..., None], known: Known) -> None:
    values: Sequence[Value] = [known[tensor] for tensor in step.initial]
    for known[step.counter] in range(_number(known[step.count])):  # noqa: B020
        values = body(values, known)
    bind(values, known)


def _while(step: While, test: Run, body: Run, bind: Callable[..., None], known: Known) -> None:
    goes_on, *values = test([known[tensor] for tensor in step.initial], known)
    while _number(goes_on):
        goes_on, *values = test(body(values, known), known)
    bind(values, known)
