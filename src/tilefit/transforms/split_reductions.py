"""Takes reductions apart where, whole, they would read memory badly or keep threads idle."""

from __future__ import annotations

from dataclasses import replace
from functools import partial

from tilefit.ir.address import axes_in, axis, contiguous_run, only_axes, outermost_first, points
from tilefit.ir.graph import Compute, Graph
from tilefit.ir.index import at_most, ceildiv
from tilefit.ir.reduction import Reduce, reduce
from tilefit.ir.scalar import Scalar, within
from tilefit.ir.term import Term, find, rewrite, substitute
from tilefit.transforms.outline import Outliner, rewrite_nodes
from tilefit.transforms.recognize import contraction, main_address, reduces_along_memory, row_axes

_LONG = 1024
_SHORT_RUN = 64
_FEW_ROWS = 8
_ONE_THREAD = 1 << 16  # elements that are not worth sharing out
_CHUNK = 4096
_STRIDED_CHUNK = 8  # rows that are read side by side; prefetchers follow few more


def split_reductions(graph: Graph) -> Graph:
    return rewrite_nodes(graph, _split)


def _suits_one_kernel(node: Compute, total: Reduce) -> bool:
    length = points(total.axes)
    if length >= _ONE_THREAD and points(row_axes(node)) < _FEW_ROWS:
        return False
    if not reduces_along_memory(node):
        return row_axes(node) == node.axes and length < _LONG
    return length < _LONG or points(contiguous_run(main_address(total), total.axes)) >= _SHORT_RUN


def _split(node: Compute, outliner: Outliner) -> Compute:
    reductions = find(Reduce, node.body)
    if all(_suits_one_kernel(node, total) for total in reductions) or contraction(node):
        return node
    if len(reductions) == 1 and row_axes(node) == node.axes:
        (total,) = reductions
        staged = _in_two_stages(total, node, outliner)
        return replace(node, body=rewrite(node.body, {total: staged}.get))
    return replace(node, body=_store_statistics(node, outliner))


def _store_statistics(node: Compute, outliner: Outliner) -> Scalar:
    """Store each reduction, with all that follows it on the same row."""
    rows = row_axes(node)

    def step(term: Term) -> Scalar | None:
        if not isinstance(term, Scalar) or not axes_in(term).issubset(rows):
            return None
        inside = find(Reduce, term)
        if not inside or (term is node.body and not isinstance(term, Reduce)):
            return None if inside else term
        return stored(term) if len(inside) == 1 or isinstance(term, Reduce) else None

    def stored(term: Scalar) -> Scalar:
        if isinstance(term, Reduce):
            term = term.rebuild([rewrite(value, step) for value in term.values])
        axes = outermost_first(rows, main_address(term))
        return outliner.store(term, axes, partial(_split, outliner=outliner))[axes]

    return rewrite(node.body, step)


def _in_two_stages(total: Reduce, node: Compute, outliner: Outliner) -> Scalar:
    """A first stage keeps some axes as parallel ones, and so reads memory in order."""
    address = main_address(total)
    if len(total.values) > 1 or total.reducer.in_order:
        return total
    (value,), axes = total.values, outermost_first(total.axes, address)
    run = contiguous_run(address, axes)
    lanes = run if points(run) < _SHORT_RUN else ()
    if lanes == axes:
        return total
    outer, *inner = (item for item in axes if item not in lanes)
    size = _CHUNK if run and not lanes else _STRIDED_CHUNK
    if not inner and at_most(outer.extent, size):
        inner, kept = [outer], lanes
    elif not inner:
        chunk = axis(f"{outer.name}h", ceildiv(outer.extent, size))
        inner = list(only_axes([axis(f"{outer.name}l", size)]))
        at = {outer: chunk * size + inner[0]}
        value = within([(at[outer], outer.extent)], substitute(value, at), total.identities[0])
        address, kept = substitute(address, at), (*only_axes([chunk]), *lanes)
    else:
        kept = (outer, *lanes)
    order = outermost_first((*node.axes, *kept), address)
    first = outliner.store(reduce(total.reducer, inner, (value,)), order)
    second = reduce(total.reducer, kept, (first[order],))
    if isinstance(second, Reduce) and _LONG * _STRIDED_CHUNK <= points(kept) < points(axes):
        return _in_two_stages(second, node, outliner)
    return second
