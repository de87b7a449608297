"""Winograd's minimal filtering for three taps: the matrices, and what they do to vectors."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from functools import reduce

from tilefit.ir.scalar import Scalar, apply

Matrix = tuple[tuple[float, ...], ...]


@dataclass(frozen=True)
class Transform:
    """`outputs @ ((inputs @ d) * (taps @ g))` correlates `d` with `g`. Each row is one product."""

    inputs: Matrix
    taps: Matrix
    outputs: Matrix  # transposed, so that it too has a row for each product

    @property
    def size(self) -> int:
        """How many results it gives."""
        return len(self.outputs[0])

    @property
    def products(self) -> int:
        return len(self.inputs)

    def without_zero_products(self, inputs: Sequence[object]) -> Transform:
        """Drops the products that cancel because some of these inputs are the same object."""

        def vanishes(row: Sequence[float]) -> bool:
            pairs = list(zip(row, inputs, strict=True))
            return not any(sum(k for k, other in pairs if other is x) for x in inputs)

        ends = (0, self.products - 1)  # schedules count on these
        kept = [n for n, row in enumerate(self.inputs) if n in ends or not vanishes(row)]
        return Transform(
            *(tuple(m[n] for n in kept) for m in (self.inputs, self.taps, self.outputs))
        )

    def of_inputs(self, values: Sequence[Scalar]) -> list[Scalar]:
        return _times(self.inputs, values)

    def of_taps(self, values: Sequence[Scalar]) -> list[Scalar]:
        return _times(self.taps, values)

    def of_products(self, values: Sequence[Scalar]) -> list[Scalar]:
        return _times(tuple(zip(*self.outputs, strict=True)), values)


def _combination(row: Sequence[float], values: Sequence[Scalar]) -> Scalar | None:
    """None if every coefficient is zero."""
    terms = sorted(((k, x) for k, x in zip(row, values, strict=True) if k), key=lambda t: t[0] != 1)
    if not terms:
        return None

    def add(total: Scalar, term: tuple[float, Scalar]) -> Scalar:
        k, x = term
        if k == 1:
            return total + x
        return total - x if k == -1 else apply("fma", x, k, total)

    (k, first), *rest = terms
    return reduce(add, rest, first if k == 1 else first * k)


def _times(matrix: Matrix, values: Sequence[Scalar]) -> list[Scalar]:
    """Rows for the points p and -p differ only in the sign of their odd part, so share work."""
    results = []
    for row in matrix:
        even = [0 if n % 2 else k for n, k in enumerate(row)]
        odd = [k if n % 2 else 0 for n, k in enumerate(row)]
        mirrored = tuple(a - b for a, b in zip(even, odd, strict=True))
        sign = 1 if odd > [-k for k in odd] else -1
        parts = _combination(even, values), _combination([k * sign for k in odd], values)
        if mirrored in matrix and parts[0] is not None and parts[1] is not None:
            results.append(parts[0] + parts[1] if sign == 1 else parts[0] - parts[1])
        else:
            result = _combination(row, values)
            assert result is not None
            results.append(result)
    return results


# At the points 0, 1, -1 and infinity. The usual fractions stand among the outputs, so that a row of
# `taps` is the powers of its point.
F2 = Transform(
    ((1, 0, -1, 0), (0, 1, 1, 0), (0, -1, 1, 0), (0, -1, 0, 1)),
    ((1, 0, 0), (1, 1, 1), (1, -1, 1), (0, 0, 1)),
    ((1, 0), (0.5, 0.5), (0.5, -0.5), (0, 1)),
)
# Also at 2 and -2.
F4 = Transform(
    (
        (4, 0, -5, 0, 1, 0),
        (0, -4, -4, 1, 1, 0),
        (0, 4, -4, -1, 1, 0),
        (0, -2, -1, 2, 1, 0),
        (0, 2, -1, -2, 1, 0),
        (0, 4, 0, -5, 0, 1),
    ),
    ((1, 0, 0), (1, 1, 1), (1, -1, 1), (1, 2, 4), (1, -2, 4), (0, 0, 1)),
    (
        (1 / 4, 0, 0, 0),
        (-1 / 6, -1 / 6, -1 / 6, -1 / 6),
        (-1 / 6, 1 / 6, -1 / 6, 1 / 6),
        (1 / 24, 1 / 12, 1 / 6, 1 / 3),
        (1 / 24, -1 / 12, 1 / 6, -1 / 3),
        (0, 0, 0, 1),
    ),
)
