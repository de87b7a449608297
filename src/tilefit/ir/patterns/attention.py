"""The parts of a node that `fuse-attention` has made."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from tilefit.ir.address import points
from tilefit.ir.cached import cached_property
from tilefit.ir.index import Axis
from tilefit.ir.reduction import SOFTMAX, SUM, Reduce
from tilefit.ir.scalar import Apply, Scalar
from tilefit.ir.term import find, rewrite


@dataclass(frozen=True)
class Attention:
    """Only the query sees `rows`, and only the value sees `columns`."""

    score: Scalar
    dot: Reduce
    query: Scalar
    key: Scalar
    value: Scalar
    batch: tuple[Axis, ...]
    rows: tuple[Axis, ...]
    keys: tuple[Axis, ...]
    columns: tuple[Axis, ...]

    @staticmethod
    def of(body: Scalar, axes: Sequence[Axis]) -> Attention:
        dot, total, *_ = find(Reduce, body)
        score, _, value = total.values
        factors = product_operands(dot)
        assert factors
        query, key = factors if factors[0].free.isdisjoint(total.axes) else factors[::-1]
        columns = tuple(axis for axis in axes if axis not in score.free)
        rows = tuple(axis for axis in axes if axis in score.free - key.free - value.free)
        batch = tuple(axis for axis in axes if axis not in (*rows, *columns))
        return Attention(score, dot, query, key, value, batch, rows, total.axes, columns)

    def score_from(self, dot: Scalar) -> Scalar:
        return rewrite(self.score, {self.dot: dot}.get)

    @cached_property
    def sizes(self) -> tuple[int, ...]:
        """Typical ones: batch, queries, keys, head and columns."""
        return tuple(map(points, (self.batch, self.rows, self.keys, self.dot.axes, self.columns)))


def is_attention(body: Scalar) -> bool:
    return any(total.reducer is SOFTMAX for total in find(Reduce, body))


def product_operands(total: Reduce) -> tuple[Scalar, ...] | None:
    term = total.values[0]
    is_product = total.reducer is SUM and isinstance(term, Apply) and term.op == "mul"
    return term.operands if is_product and isinstance(term, Apply) else None
