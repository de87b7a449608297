"""The graph nodes whose elements cannot be computed independently: scan, scatter and sort.

Their operands are stored, row-major, in types that need no widening, unless they are only moved.
`Compute` nodes around them do all reshaping and converting.
"""

from __future__ import annotations

from dataclasses import dataclass

from tilefit.ir.dtypes import DType
from tilefit.ir.graph import Serial, Tensor
from tilefit.ir.scalar import Scalar


@dataclass(frozen=True, eq=False)
class Argument(Scalar):
    """A value in a combining expression. The earlier value is number 0, and the new one 1."""

    number: int
    type: DType

    @property
    def dtype(self) -> DType:
        return self.type


@dataclass(frozen=True, eq=False)
class Scan(Serial):
    """Along `axis`, each element combines the one before it with the operand's."""

    axis: int
    combine: Scalar


@dataclass(frozen=True, eq=False)
class Scatter(Serial):
    """The operands are (base, offsets, updates). The result starts as the base.

    In order, the updates under each index of `offsets` combine into the consecutive elements that
    start at that flat offset, which must be in range. If it `is_disjoint`, no two of them meet, so
    any order will do.
    """

    combine: Scalar
    is_disjoint: bool = False

    @property
    def base(self) -> Tensor:
        return self.operands[0]


@dataclass(frozen=True, eq=False)
class Sort(Serial):
    """The positions of the least integers along the last axis, in order; ties keep theirs."""
