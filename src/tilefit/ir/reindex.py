"""Replaces a node's axes with new ones, as splitting and fusing loops does."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace

from tilefit.ir.graph import Compute
from tilefit.ir.index import Axis, Index
from tilefit.ir.reduction import Reduce, reduce
from tilefit.ir.scalar import Scalar
from tilefit.ir.term import Term, rewrite, substitute


def splice_axes(
    axes: Sequence[Axis], old: Mapping[Axis, Index], new: Sequence[Axis]
) -> tuple[Axis, ...]:
    first = next((at for at, item in enumerate(axes) if item in old), None)
    if first is None:
        return tuple(axes)
    return (*axes[:first], *new, *(item for item in axes[first:] if item not in old))


def reindex_body(body: Scalar, old: Mapping[Axis, Index], new: Sequence[Axis]) -> Scalar:
    """Give each `old` axis its value in terms of the `new` ones, even where it is bound."""

    def step(term: Term) -> Term | int | None:
        if isinstance(term, Reduce):
            values = tuple(rewrite(value, step) for value in term.values)
            return reduce(term.reducer, splice_axes(term.axes, old, new), values, term.pick)
        return old.get(term) if isinstance(term, Axis) else None

    return rewrite(body, step)


def reindex(node: Compute, old: Mapping[Axis, Index], new: Sequence[Axis]) -> Compute:
    return replace(
        node,
        axes=splice_axes(node.axes, old, new),
        indices=tuple(substitute(index, old) for index in node.indices),
        body=reindex_body(node.body, old, new),
    )
