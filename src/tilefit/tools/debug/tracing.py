"""Follows NaNs and infinities through a run, back to the node that made them."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from tilefit.interpreter.evaluate import Arrays, RunNode, Symbols, run_graph
from tilefit.ir.control import Unit
from tilefit.ir.dtypes import BY_NUMPY_NAME, Array
from tilefit.ir.graph import Node, Tensor
from tilefit.runtime.control import run_function


@dataclass(frozen=True)
class Cause:
    """Why a tensor is not finite."""

    is_nan: bool
    node: Node | None  # None for what the caller gave
    count: int
    size: int
    after: Cause | None = None  # the infinity from which a NaN was made


def _cause(array: Array, node: Node | None, earlier: Sequence[Cause] = ()) -> Cause | None:
    if not BY_NUMPY_NAME[array.dtype.name].is_float or np.isfinite(array).all():
        return None
    nans = np.count_nonzero(np.isnan(array))
    for cause in earlier:
        if cause.is_nan == bool(nans):
            return cause
    count = nans or np.count_nonzero(np.isinf(array))
    return Cause(bool(nans), node, int(count), array.size, earlier[0] if nans and earlier else None)


def trace(
    unit: Unit, inputs: Sequence[Array], function: int, run: RunNode
) -> tuple[list[Array], Cause | None]:
    """The results, and what made their first NaN. A NaN that the model drops again is no fault."""
    causes: dict[Tensor, Cause | None] = {}
    # Between graphs there are only arrays. They are kept, so that no other takes their id.
    handed = {id(x): (x, cause) for x in inputs if (cause := _cause(x, None))}

    def cause_of(array: Array) -> Cause | None:
        return handed.get(id(array), (None, None))[1]

    def step(node: Node, arrays: Arrays, symbols: Symbols) -> Array:
        result = run(node, arrays, symbols)
        earlier = [cause for tensor in node.operands if (cause := causes.get(tensor))]
        causes[node.result] = _cause(result, node, earlier)
        return result

    def call(number: int, arrays: Sequence[Array], symbols: Symbols) -> list[Array]:
        graph = unit.graphs[number]
        causes.update(zip(graph.inputs, map(cause_of, arrays), strict=True))
        results = run_graph(graph, arrays, symbols, step)
        for tensor, result in zip(graph.outputs, results, strict=True):
            if cause := causes.get(tensor):
                handed[id(result)] = result, cause
        return results

    results = run_function(unit.functions[function].body, inputs, call)
    made = (cause for cause in map(cause_of, results) if cause and cause.is_nan and cause.node)
    return results, next(made, None)
