"""Attention for one query, as when decoding. The lanes lie along the head, keys and columns."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from functools import partial

from tilefit.ir.address import contiguous_run, unravel, volume
from tilefit.ir.dtypes import F32
from tilefit.ir.index import Axis, Index, ceildiv, minimum
from tilefit.ir.kernel import Buffer, Read, Shuffle
from tilefit.ir.patterns.attention import Attention
from tilefit.ir.scalar import Scalar, apply, const, within
from tilefit.ir.term import substitute
from tilefit.schedule.cpu.vector_loop import Vector, vector_loop
from tilefit.schedule.math.elementary import exp_of_negative
from tilefit.schedule.math.expansions import EXPANSIONS
from tilefit.schedule.nest import Nest
from tilefit.schedule.softmax import OnlineSoftmax, halvings, larger, with_state
from tilefit.schedule.vectorize import Lanes

_UNROLL = 4


def suits_one_query(attention: Attention) -> bool:
    """Whether each key and each value is contiguous in memory."""
    return all(
        isinstance(operand, Read) and contiguous_run(operand.address, axes) == axes
        for operand, axes in (
            (attention.key, attention.dot.axes),
            (attention.value, attention.columns),
        )
    )


def exp(x: Scalar, halved: Scalar | None) -> Scalar:
    return EXPANSIONS["exp"](x) if halved is None else exp_of_negative(x, halved)


class OneQuery:
    """`at` fixes the batch and the query. The scratch is for the query, scores and sums."""

    def __init__(
        self,
        nest: Nest,
        attention: Attention,
        lanes: Lanes,
        at: dict[Axis, Index],
        scratch: Sequence[Buffer],
    ) -> None:
        self.nest, self.attention, self.lanes, self.at = nest, attention, lanes, at
        self.builder, self.single = lanes.builder, Lanes(lanes.builder, 1)
        self.query, self.scores, self.sums = scratch
        *_, self.head, self.columns = attention.sizes

    def attend(self, block: int) -> None:
        builder, keys = self.builder, volume(self.attention.keys)
        self._fill(self.query, self.head, self.attention.query, self.attention.dot.axes)
        self._fill(self.sums, self.columns, const(0, F32), self.attention.columns)
        softmax = OnlineSoftmax(builder, exp, halvings(self.attention))
        for number in builder.loop("block", ceildiv(keys, block)):
            start, count = number * block, minimum(block, keys - number * block)
            for key in builder.loop("key", block, stop=count):
                self.single.write(self.scores.at(key), self._dot(start + key))
            factor = self._softmax(start, count, softmax)
            weigh = partial(self._multiply_values, start, count, block, factor)
            vector_loop(self.lanes, self.columns, _UNROLL, weigh)
        vector_loop(
            self.lanes, self.columns, 1, partial(self._write_result, softmax.largest, softmax.total)
        )

    def _fill(self, buffer: Buffer, size: int, value: Scalar, axes: Sequence[Axis]) -> None:
        def step(vectors: Sequence[Vector]) -> None:
            for vector in vectors:
                element = substitute(value, self.at | unravel(vector.position, axes))
                self.lanes.write(buffer.at(vector.position), element, vector.bounds)

        vector_loop(self.lanes, size, 1, step)

    def _of_key(self, value: Scalar, key: Index, more: dict[Axis, Index]) -> Scalar:
        return substitute(value, self.at | unravel(key, self.attention.keys) | more)

    def _reduce_lanes(self, combine: Callable[[Scalar, Scalar], Scalar], vector: Scalar) -> Scalar:
        while half := vector.lanes // 2:
            low, high = (Shuffle(vector, tuple(range(n, n + half))) for n in (0, half))
            vector = self.builder.let("half", combine(low, high))
        return vector

    def _dot(self, key: Index) -> Scalar:
        lanes, attention = self.lanes, self.attention
        dot = self.builder.let("dot", const(0, F32), lanes.count)

        def step(vectors: Sequence[Vector]) -> None:
            for vector in vectors:  # a masked read gives zeros
                element = self._of_key(
                    attention.key, key, unravel(vector.position, attention.dot.axes)
                )
                pair = (
                    lanes.value(x, vector.bounds) for x in (self.query.at(vector.position), element)
                )
                self.builder.assign(dot, apply("fma", *pair, dot))

        vector_loop(lanes, self.head, _UNROLL, step)
        return self._reduce_lanes(Scalar.__add__, dot)

    def _softmax(self, start: Index, count: Index, softmax: OnlineSoftmax) -> Scalar:
        """Turns a block's dots into weights. Gives the factor for the sums so far."""
        builder, lanes, attention = self.builder, self.lanes, self.attention
        most = builder.let("most", softmax.largest, lanes.count)

        def score(vectors: Sequence[Vector]) -> None:
            for vector in vectors:
                place = self.scores.at(vector.position)
                dot = builder.let("dot", lanes.value(place, vector.bounds))
                value = self._of_key(attention.score_from(dot), start + vector.position, {})
                value = lanes.value(within(vector.bounds, value, -math.inf))
                value = builder.let("score", value, lanes.count)
                lanes.write(place, value, vector.bounds)
                builder.assign(most, larger(most, value))

        vector_loop(lanes, count, 1, score)
        factor = softmax.rebase(self._reduce_lanes(larger, most))
        weights = builder.let("weights", const(0, F32), lanes.count)

        def weigh(vectors: Sequence[Vector]) -> None:
            for vector in vectors:
                place = self.scores.at(vector.position)
                value = builder.let("score", lanes.value(within(vector.bounds, place, -math.inf)))
                weight = softmax.weight(value)
                lanes.write(place, weight, vector.bounds)
                builder.assign(weights, weights + weight)

        vector_loop(lanes, count, 1, weigh)
        softmax.add(self._reduce_lanes(Scalar.__add__, weights))
        return factor

    def _multiply_values(
        self, start: Index, count: Index, block: int, factor: Scalar, vectors: Sequence[Vector]
    ) -> None:
        builder, lanes, attention = self.builder, self.lanes, self.attention
        sums = {
            v: builder.let(
                "sum", lanes.value(self.sums.at(v.position), v.bounds) * factor, lanes.count
            )
            for v in vectors
        }
        for key in builder.loop("key", block, stop=count):
            weight = builder.let("weight", self.scores.at(key), lanes.count)
            for vector, total in sums.items():
                value = self._of_key(
                    attention.value, start + key, unravel(vector.position, attention.columns)
                )
                builder.assign(
                    total, apply("fma", weight, lanes.value(value, vector.bounds), total)
                )
        for vector, total in sums.items():
            lanes.write(self.sums.at(vector.position), total, vector.bounds)

    def _write_result(self, largest: Scalar, total: Scalar, vectors: Sequence[Vector]) -> None:
        for vector in vectors:
            sums = self.lanes.value(self.sums.at(vector.position), vector.bounds)
            state = largest, total, self.builder.let("sums", sums)
            at = self.at | unravel(vector.position, self.attention.columns)
            body = substitute(with_state(self.nest.body, state, halvings(self.attention)), at)
            self.lanes.write(substitute(self.nest.store, at), body, vector.bounds)
