"""Non-maximum suppression of boxes."""

from __future__ import annotations

from dataclasses import dataclass

from tilefit.ir.address import delinearize
from tilefit.ir.dtypes import I64
from tilefit.ir.graph import Tensor
from tilefit.ir.index import Index
from tilefit.ir.reduction import MAX, MIN
from tilefit.ir.scalar import Scalar, apply, dynamic, index_value, is_nan, select
from tilefit.ops.builder import compute, fail, over, require_equal
from tilefit.ops.elementwise import elementwise, full
from tilefit.ops.loops import while_true
from tilefit.ops.movement import move_axis
from tilefit.ops.selection import true_positions

Span = tuple[Scalar, Scalar]


@dataclass(frozen=True)
class _Boxes:
    tensor: Tensor
    are_centred: bool  # a centre and a size, and otherwise two opposite corners

    def spans(self, batch: Index, box: Index) -> list[Span]:
        pairs = [(self.tensor[batch, box, n], self.tensor[batch, box, n + 2]) for n in (0, 1)]
        if self.are_centred:
            return [(centre - size / 2, centre + size / 2) for centre, size in pairs]
        return [(apply("min", *pair), apply("max", *pair)) for pair in pairs]


def _area(spans: list[Span]) -> Scalar:
    height, width = (apply("max", high - low, 0) for low, high in spans)
    return height * width


def _overlap(one: list[Span], other: list[Span]) -> Scalar:
    """The intersection over the union."""
    pairs = zip(one, other, strict=True)
    common = _area([(apply("max", a[0], b[0]), apply("min", a[1], b[1])) for a, b in pairs])
    return select(common > 0, common / (_area(one) + _area(other) - common), 0)


def suppress(
    boxes: Tensor,
    scores: Tensor,
    most: Scalar,
    overlap_limit: Scalar,
    score_limit: Scalar | None,
    *,
    centred: bool,
) -> Tensor:
    """Rows of (batch, class, box), best first in each class, and at `most` so many for each.

    A round picks the best box that is left in every class at once, and drops those it overlaps.
    """
    if boxes.rank != 3 or scores.rank != 3:
        fail(f"boxes and scores must have rank 3, unlike {boxes} and {scores}")
    batches, classes, count = scores.shape
    for given, wanted in zip(boxes.shape, (batches, count, 4), strict=True):
        require_equal(given, wanted, "the boxes have a wrong extent")
    if scores.size == 0:
        return full([0, 3], 0, I64)
    geometry = _Boxes(boxes, centred)

    def state(left: Tensor, rounds: Scalar) -> list[Tensor]:
        goes_on = over(MAX, scores.shape, lambda *at: left[at]) & (rounds < most)
        return [compute((), lambda: goes_on), compute((), lambda: rounds), left]

    def pick(_: Tensor, rounds: Tensor, left: Tensor) -> list[Tensor]:
        def best_score(*at: Index) -> Scalar:
            lowest = scores.dtype.lowest
            return over(MAX, [count], lambda n: select(left[(*at, n)], scores[(*at, n)], lowest))

        def first_best(*at: Index) -> Scalar:
            def place(n: Index) -> Scalar:
                is_best = left[(*at, n)] & apply("eq", scores[(*at, n)], best[at])
                return select(is_best, index_value(n), index_value(count))

            return over(MIN, [count], place)

        def stays(batch: Index, class_: Index, box: Index) -> Scalar:
            winner = apply("min", picks[batch, class_], index_value(count - 1))
            spans = (geometry.spans(batch, n) for n in (box, dynamic(winner, count)))
            goes = (_overlap(*spans) > overlap_limit) | apply("eq", winner, index_value(box))
            return left[batch, class_, box] & ~goes

        best = compute([batches, classes], best_score)
        picks = compute([batches, classes], first_best)
        return [*state(compute(scores.shape, stays), rounds[()] + 1), picks]

    left = elementwise(lambda s: ~is_nan(s) if score_limit is None else s > score_limit, scores)
    picks = move_axis(while_true(state(left, index_value(0)), pick)[-1], 0, -1)
    kept = true_positions(elementwise(lambda box: box < index_value(count), picks))

    def element(row: Index, column: Index) -> Scalar:
        batch, class_, _ = at = delinearize(dynamic(kept[row], picks.size), picks.shape)
        group = select(index_value(column) < 1, index_value(batch), index_value(class_))
        return select(index_value(column) < 2, group, picks[at])

    return compute([kept.size, 3], element)
