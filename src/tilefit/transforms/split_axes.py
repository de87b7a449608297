"""Splits axes, so that indices with divisions become affine."""

from __future__ import annotations

from collections.abc import Sequence

from tilefit.ir.address import axis, only_axes
from tilefit.ir.graph import Compute, Graph
from tilefit.ir.index import Axis, Division, Index, exact_quotient
from tilefit.ir.reindex import reindex
from tilefit.ir.term import Term, find, free, substitute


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
        node = reindex(node, *split)
    return node


def split_axes(graph: Graph) -> Graph:
    """A fused reshape or a grouped convolution leaves divisions that would hide its structure."""
    return graph.map(split_node)
