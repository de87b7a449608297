"""Changes of a node's iteration space, and the pass that splits axes to make indices affine."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace

from tilefit.ir.address import axis, only_axes
from tilefit.ir.graph import Compute, Graph
from tilefit.ir.index import Axis, Division, Index, exact_quotient
from tilefit.ir.reduction import Reduce, reduce
from tilefit.ir.scalar import Scalar
from tilefit.ir.term import Term, find, free, rewrite, substitute


def swap_axes(
    axes: Sequence[Axis], old: Mapping[Axis, Index], new: Sequence[Axis]
) -> tuple[Axis, ...]:
    first = next((at for at, item in enumerate(axes) if item in old), None)
    if first is None:
        return tuple(axes)
    return (*axes[:first], *new, *(item for item in axes[first:] if item not in old))


def respace_body(body: Scalar, old: Mapping[Axis, Index], new: Sequence[Axis]) -> Scalar:
    """Give each `old` axis its value in terms of the `new` ones, even where it is bound."""

    def step(term: Term) -> Term | int | None:
        if isinstance(term, Reduce):
            values = tuple(rewrite(value, step) for value in term.values)
            return reduce(term.reducer, swap_axes(term.axes, old, new), values, term.pick)
        return old.get(term) if isinstance(term, Axis) else None

    return rewrite(body, step)


def respace(node: Compute, old: Mapping[Axis, Index], new: Sequence[Axis]) -> Compute:
    return replace(
        node,
        axes=swap_axes(node.axes, old, new),
        indices=tuple(substitute(index, old) for index in node.indices),
        body=respace_body(node.body, old, new),
    )


def _split(*terms: Term | int) -> tuple[dict[Axis, Index], tuple[Axis, ...]] | None:
    """A split that turns some `axis // n` and `axis % n` into axes of their own."""
    for division in find(Division, *terms):
        whole, size = division.dividend, division.divisor
        if isinstance(whole, Axis) and not free(size) and whole.extent != 0:
            count = exact_quotient(whole.extent, size)
            if count is not None and count != 1:
                high, low = axis(f"{whole.name}h", count), axis(f"{whole.name}l", size)
                return {whole: high * size + low}, only_axes((high, low))
    return None


def becomes_affine(indices: Sequence[Index]) -> bool:
    while split := _split(*indices):
        indices = [substitute(index, split[0]) for index in indices]
    return not any(division.free for division in find(Division, *indices))


def split_node(node: Compute) -> Compute:
    while split := _split(node.body):
        node = respace(node, *split)
    return node


def split_axes(graph: Graph) -> Graph:
    """A fused reshape or a grouped convolution leaves divisions that would hide its structure."""
    return graph.map(split_node)
