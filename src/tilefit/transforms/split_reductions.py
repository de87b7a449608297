"""Takes reductions apart where, whole, they would read memory badly or keep threads idle."""

from __future__ import annotations

from dataclasses import replace
from functools import partial
from typing import NamedTuple

from tilefit.ir.address import axes_in, axis, contiguous_run, only_axes, outermost_first, points
from tilefit.ir.graph import TILED, Compute, Graph
from tilefit.ir.index import at_most, ceildiv
from tilefit.ir.patterns.accesses import main_address
from tilefit.ir.patterns.rows import as_row_or_map, reduces_along_memory, row_axes
from tilefit.ir.reduction import Reduce, reduce
from tilefit.ir.scalar import Scalar, within
from tilefit.ir.term import Term, find, rewrite, substitute
from tilefit.transforms.outline import Outliner, rewrite_nodes

_SHORT_RUN = 64


class Sizes(NamedTuple):
    """Where a kind of target stops liking a reduction whole, and the parts that it likes."""

    long: int  # terms, for one thread to take with a stride
    too_long: int  # terms of a row, unless there are `many_rows`
    many_rows: int
    chunk: int
    strided_chunk: int
    many_columns: int | None  # so many reductions side by side are never split
    small: int  # terms in all, for which another launch would cost more than it saves


# A CPU reads eight rows side by side; prefetchers follow few more.
FOR_CPUS = Sizes(1024, 1 << 16, 8, 4096, 8, None, 0)


def for_gpu(units: int) -> Sizes:
    return Sizes(256, 1 << 15, units, 4096, 32, units * 512, 1 << 19)


def split_reductions(graph: Graph, sizes: Sizes) -> Graph:
    return rewrite_nodes(graph, partial(_split, sizes=sizes))


def _suits_one_kernel(node: Compute, total: Reduce, sizes: Sizes) -> bool:
    length, rows = points(total.axes), row_axes(node)
    if length >= sizes.too_long and points(rows) < sizes.many_rows:
        return False
    if length * points(rows) < sizes.small:
        return True
    if not reduces_along_memory(node):
        is_wide = sizes.many_columns is not None and points(rows) >= sizes.many_columns
        return rows == node.axes and (length < sizes.long or is_wide)
    run = contiguous_run(main_address(total), total.axes)
    return length < sizes.long or points(run) >= _SHORT_RUN


def _split(node: Compute, outliner: Outliner, sizes: Sizes) -> Compute:
    reductions = find(Reduce, node.body)
    if node.kind in TILED or all(_suits_one_kernel(node, total, sizes) for total in reductions):
        return node
    if len(reductions) == 1 and row_axes(node) == node.axes:
        (total,) = reductions
        staged = _in_two_stages(total, node, outliner, sizes)
        return as_row_or_map(replace(node, body=rewrite(node.body, {total: staged}.get)))
    return as_row_or_map(replace(node, body=_store_statistics(node, outliner, sizes)))


def _store_statistics(node: Compute, outliner: Outliner, sizes: Sizes) -> Scalar:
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
        return outliner.store(term, axes, partial(_split, outliner=outliner, sizes=sizes))[axes]

    return rewrite(node.body, step)


def _in_two_stages(total: Reduce, node: Compute, outliner: Outliner, sizes: Sizes) -> Scalar:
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
    size = sizes.chunk if run and not lanes else sizes.strided_chunk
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
    is_still_long = sizes.long * sizes.strided_chunk <= points(kept) < points(axes)
    if isinstance(second, Reduce) and is_still_long:
        return _in_two_stages(second, node, outliner, sizes)
    return second
