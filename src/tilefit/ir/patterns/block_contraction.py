"""Block contractions: products of small integers, with scales for each block of K."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from tilefit.errors import InternalError
from tilefit.ir.address import points
from tilefit.ir.dtypes import F32
from tilefit.ir.index import Axis
from tilefit.ir.patterns.contraction import Contraction, packed_contraction
from tilefit.ir.reduction import SUM, Reduce
from tilefit.ir.scalar import Apply, Scalar, bitcast
from tilefit.ir.term import find
from tilefit.ir.value_range import MAGIC


@dataclass(frozen=True)
class BlockContraction:
    """The sum, over blocks, of `(start + dots) * column_scale * row_scale + offset * row_sum`.

    `dots` multiplies one block's integers. `start` corrects for their zero point, and also adds the
    bits of `MAGIC`. The result then reads as a float, with no instruction to convert it.
    """

    block: Axis
    dots: Contraction
    start: Scalar
    column_scale: Scalar
    row_scale: Scalar
    offsets: tuple[Scalar, Scalar] | None  # the columns' offset and the rows' sum

    @property
    def blocks(self) -> int:
        return points([self.block])

    @property
    def size(self) -> int:
        """Of a block."""
        return points(self.dots.k_axes)

    @property
    def activation(self) -> Scalar:
        return _before_cast(self.dots.lhs)

    @property
    def code(self) -> Scalar:
        return _before_cast(self.dots.rhs)

    @property
    def row_operands(self) -> tuple[Scalar, ...]:
        return self.activation, self.start, self.row_scale, *(self.offsets or ())[1:]

    @property
    def column_factors(self) -> tuple[Scalar, ...]:
        return (self.column_scale, self.offsets[0]) if self.offsets else (self.column_scale,)

    @property
    def total(self) -> Reduce:
        whole = bitcast(self.start + self.dots.total, F32) - MAGIC
        term = whole * self.column_scale * self.row_scale
        if self.offsets:
            term += self.offsets[0] * self.offsets[1]
        return Reduce(SUM, (self.block,), (term,), 0)


def block_contractions(body: Scalar, axes: Sequence[Axis]) -> list[BlockContraction]:
    """The one or two in a node. Two have the same `row_operands`."""
    return [_parsed(total, axes) for total in find(Reduce, body) if len(find(Reduce, total)) > 1]


def _parsed(total: Reduce, axes: Sequence[Axis]) -> BlockContraction:
    """The inverse of `BlockContraction.total`."""
    (block,), term, offsets = total.axes, total.values[0], None
    match term:
        case Apply("add", (term, Apply("mul", (offset, row_sum)))):
            offsets = offset, row_sum
    match term:
        case Apply("mul", (Apply("mul", (Apply("sub", (whole, _)), column_scale)), row_scale)):
            (integer,) = whole.children
            assert isinstance(integer, Apply)
            dots, start = packed_contraction(total, axes), integer.operands[0]
            return BlockContraction(block, dots, start, column_scale, row_scale, offsets)
    raise InternalError("a block contraction has lost its form")


def _before_cast(value: Scalar) -> Scalar:
    assert isinstance(value, Apply)
    return value.operands[0]
