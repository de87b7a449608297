"""Computes deferred constants, a slab at a time, so that no temporary array is large."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import TypeAlias

import numpy as np

from tilefit.errors import InternalError
from tilefit.interpreter.evaluate import Arrays, run_node
from tilefit.ir.address import axes_over, only_axes
from tilefit.ir.dtypes import Array
from tilefit.ir.evaluation import evaluate
from tilefit.ir.graph import Compute, Encoded, Parameter, Tensor, deferred_behind, plain_compute
from tilefit.ir.term import substitute

Lookup: TypeAlias = Callable[[Parameter], Array]

_SLAB = 1 << 20  # elements


def _unknown(parameter: Parameter) -> Array:
    raise InternalError(f"the parameter {parameter.label} has no value yet")


def value_of(tensor: Tensor, lookup: Lookup = _unknown) -> Array:
    """Of any constant."""
    if tensor.data is not None:
        return tensor.data
    return _value(tensor, _operands(tensor, lookup), lookup)


def slabs_of(tensor: Tensor) -> Iterator[Array]:
    """The elements of a constant that needs no parameter, in order."""
    if tensor.data is None and isinstance(tensor.source, Compute):
        return _slabs(tensor.source, _operands(tensor, _unknown))
    return _cut(value_of(tensor))


def _operands(tensor: Tensor, lookup: Lookup) -> Arrays:
    """What lies further back is dropped as soon as its last reader has run."""
    steps = {
        x: x.source.operands if isinstance(x.source, Compute) else []
        for x in deferred_behind(tensor)
    }
    last_reader = {operand: x for x, operands in steps.items() for operand in operands}
    arrays: dict[Tensor, Array] = {}
    for step in list(steps)[:-1]:
        arrays[step] = _value(step, arrays, lookup)
        arrays = {x: array for x, array in arrays.items() if last_reader[x] is not step}
    return arrays


def _value(tensor: Tensor, arrays: Arrays, lookup: Lookup) -> Array:
    if isinstance(tensor.source, Parameter):
        return lookup(tensor.source)
    if isinstance(tensor.source, Encoded):
        return tensor.source.decode()
    assert tensor.source
    result, start = np.empty([evaluate(n, {}) for n in tensor.shape], tensor.dtype.numpy), 0
    for slab in _slabs(tensor.source, arrays):
        result.reshape(-1)[start : start + slab.size].reshape(slab.shape)[...] = slab
        start += slab.size
    return result


def _boxes(shape: list[int]) -> Iterator[tuple[slice, ...]]:
    """Parts of a shape that follow each other in memory."""
    last = next(d for d in range(len(shape)) if math.prod(shape[d + 1 :]) <= _SLAB)
    step = _SLAB // math.prod(shape[last + 1 :])
    for outer in np.ndindex(*shape[:last]):
        for start in range(0, shape[last], step):
            own = slice(start, min(start + step, shape[last]))
            yield *(slice(n, n + 1) for n in outer), own, *(slice(0, n) for n in shape[last + 1 :])


def _cut(array: Array) -> Iterator[Array]:
    yield from [array] if array.size <= _SLAB else (array[x] for x in _boxes(list(array.shape)))


def _slabs(node: Compute, arrays: Arrays) -> Iterator[Array]:
    shape = [evaluate(extent, {}) for extent in node.result.shape]
    if not node.is_plain or math.prod(shape) <= _SLAB:
        yield from _cut(run_node(node, arrays, {}))
        return
    for box in _boxes(shape):
        part = replace(node.result, shape=tuple(x.stop - x.start for x in box))
        places = zip(box, axes_over("i", part.shape), shape, strict=True)
        shifted = (x.start + index for x, index, extent in places if extent != 1)
        body = substitute(node.body, dict(zip(only_axes(node.indices), shifted, strict=True)))
        yield run_node(plain_compute(part, body, node.origins), arrays, {})
