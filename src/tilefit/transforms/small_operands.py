"""Copies constants and small operands into the order in which vectors will read them."""

from __future__ import annotations

from dataclasses import replace

from tilefit.ir.address import axes_in, contiguous_run, outermost_first, points
from tilefit.ir.graph import Compute, Graph, Load
from tilefit.ir.index import Axis, estimate
from tilefit.ir.reduction import Reduce
from tilefit.ir.scalar import Dynamic, Scalar, Within
from tilefit.ir.term import Term, find, rewrite
from tilefit.transforms.outline import Outliner, rewrite_nodes
from tilefit.transforms.recognize import reduces_along_memory

_GOOD_RUN = 32
_SMALL = 16  # how many times over a small operand is read


def align_small_operands(graph: Graph) -> Graph:
    return rewrite_nodes(graph, _align)


def _vector_axes(node: Compute) -> tuple[Axis, ...]:
    """The last few axes of the store, which a kernel would like to treat as one."""
    run = contiguous_run(node.address, node.axes)
    while points(run[1:]) >= _GOOD_RUN:
        run = run[1:]
    return run


def _align(node: Compute, outliner: Outliner) -> Compute:
    if node.panel or reduces_along_memory(node):
        return node
    vector = _vector_axes(node)
    reduced = [axis for total in find(Reduce, node.body) for axis in total.axes]
    scope = list(dict.fromkeys([*node.axes, *reduced]))

    def step(term: Term) -> Scalar | None:
        if isinstance(term, Within | Dynamic):
            return term  # type: ignore[return-value]
        if not isinstance(term, Load):
            return None
        if term.free.isdisjoint(vector) or contiguous_run(term.address, vector) == vector:
            return term
        others = [axis for axis in scope if axis in axes_in(term) and axis not in vector]
        axes = (*outermost_first(others, term.address), *vector)
        is_free = term.tensor.data is not None and points(axes) <= estimate(term.tensor.size)
        is_small = points(axes) * _SMALL <= points(scope)
        if not (is_free or is_small) or find(Dynamic, term):
            return term
        return outliner.store(term, axes)[axes]

    return replace(node, body=rewrite(node.body, step))
