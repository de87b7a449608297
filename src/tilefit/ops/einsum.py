"""Einstein summation, as contractions of two tensors at a time."""

from __future__ import annotations

import itertools
import math
import operator
import re
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import reduce

from tilefit.ir.evaluation import estimate
from tilefit.ir.graph import Tensor
from tilefit.ir.index import Index
from tilefit.ir.reduction import SUM
from tilefit.ir.scalar import Scalar
from tilefit.ops.builder import compute, fail, over
from tilefit.ops.elementwise import broadcast_indices, broadcast_shapes, convert
from tilefit.wording import quote

_TERM = re.compile(r"([A-Za-z]*)(\.\.\.)?([A-Za-z]*)")


@dataclass(frozen=True, eq=False)
class _Factor:
    tensor: Tensor
    labels: Sequence[str]  # the axes of an ellipsis are numbered from the back


def _labels(term: str, rank: int) -> list[str]:
    parts = _TERM.fullmatch(term) or fail(f"{quote(term)} is not a term of an equation")
    unnamed = rank - len(parts[1]) - len(parts[3])
    if unnamed < 0 or (unnamed and not parts[2]):
        fail(f"{quote(term)} does not suit an operand of rank {rank}")
    return [*parts[1], *map(str, range(-unnamed, 0)), *parts[3]]


def _parse(equation: str, operands: Sequence[Tensor]) -> tuple[list[_Factor], list[str]]:
    left, arrow, right = equation.replace(" ", "").partition("->")
    terms = left.split(",")
    if len(terms) != len(operands):
        fail(f"the equation has {len(terms)} terms for {len(operands)} operands")
    factors = [_Factor(x, _labels(term, x.rank)) for x, term in zip(operands, terms, strict=True)]
    counts = Counter(label for factor in factors for label in factor.labels)
    if not arrow:
        right = "..." + "".join(sorted(c for c, n in counts.items() if c.isalpha() and n == 1))
    unnamed = sum(not label.isalpha() for label in counts) if "..." in right else 0
    result = _labels(right, unnamed + len(right.replace("...", "")))
    if len(set(result)) < len(result) or not set(result) <= set(counts):
        fail(f"{quote(right)} must name axes of the operands, each once")
    return factors, result


def _contract(
    factors: Sequence[_Factor], kept: Sequence[str], extents: Mapping[str, Index]
) -> _Factor:
    summed = list(dict.fromkeys(c for factor in factors for c in factor.labels if c not in kept))

    def term(*at: Index) -> Scalar:
        indices = dict(zip((*kept, *summed), at, strict=True))

        def read(factor: _Factor) -> Scalar:
            wide, own = ([known[c] for c in factor.labels] for known in (extents, indices))
            return factor.tensor[broadcast_indices(factor.tensor.shape, tuple(wide), own)]

        return reduce(operator.mul, map(read, factors))

    def element(*at: Index) -> Scalar:
        return over(SUM, [extents[label] for label in summed], lambda *inner: term(*at, *inner))

    return _Factor(compute([extents[label] for label in kept], element), kept)


def einsum(equation: str, operands: Sequence[Tensor]) -> Tensor:
    """As `numpy.einsum`. The pair with the smallest product goes first."""
    factors, result = _parse(equation, operands)
    extents: dict[str, Index] = {}
    for factor in factors:
        for label, extent in zip(factor.labels, factor.tensor.shape, strict=True):
            (extents[label],) = broadcast_shapes([extents.get(label, 1)], [extent])

    def needed_after(group: Sequence[_Factor]) -> list[str]:
        wanted = {*result, *(c for other in factors if other not in group for c in other.labels)}
        return list(dict.fromkeys(c for factor in group for c in factor.labels if c in wanted))

    def size_after(pair: Sequence[_Factor]) -> int:
        return math.prod(estimate(extents[label]) for label in needed_after(pair))

    # An axis that only one operand has is summed before any product.
    factors = [_contract([factor], needed_after([factor]), extents) for factor in factors]
    while len(factors) > 2:
        pair = min(itertools.combinations(factors, 2), key=size_after)
        product = _contract(pair, needed_after(pair), extents)
        factors = [product, *(factor for factor in factors if factor not in pair)]
    return convert(_contract(factors, result, extents).tensor, operands[0].dtype)
