"""The parts of a node that `fuse-attention` has made."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from tilefit.ir.address import points
from tilefit.ir.cached import cached_property
from tilefit.ir.index import Axis
from tilefit.ir.patterns.contraction import product_operands
from tilefit.ir.reduction import SOFTMAX, Reduce
from tilefit.ir.scalar import Scalar
from tilefit.ir.term import find, rewrite


@dataclass(frozen=True)
class Attention:
    """`softmax(score) @ value`, where `score` is a function of `dot = query · key`.

    Only the query depends on `rows`, and only the value on `columns`.
    """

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
        operands = product_operands(dot)
        assert operands
        query, key = operands
        if not query.free.isdisjoint(total.axes):
            query, key = key, query
        columns = tuple(axis for axis in axes if axis not in score.free)
        rows = tuple(axis for axis in axes if axis in score.free - key.free - value.free)
        batch = tuple(axis for axis in axes if axis not in (*rows, *columns))
        return Attention(score, dot, query, key, value, batch, rows, total.axes, columns)

    def score_from(self, dot: Scalar) -> Scalar:
        return rewrite(self.score, {self.dot: dot}.get)

    @cached_property
    def sizes(self) -> tuple[int, ...]:
        """The typical sizes of the batch, queries, keys, head and columns."""
        return tuple(map(points, (self.batch, self.rows, self.keys, self.dot.axes, self.columns)))


def is_attention(body: Scalar) -> bool:
    return any(total.reducer is SOFTMAX for total in find(Reduce, body))
