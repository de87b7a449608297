"""Sorts one row in one thread. The result holds a heap of the least keys, so it needs no scratch.

Taking k of n costs n log k at the most, and about n when few keys enter the heap.
"""

from __future__ import annotations

from functools import partial

from tilefit.ir.dtypes import I64
from tilefit.ir.index import Index, interval, minimum
from tilefit.ir.kernel import Read, Write
from tilefit.ir.scalar import Dynamic, Scalar, apply, const, index_value, select
from tilefit.ir.term import substitute
from tilefit.schedule.builder import KernelBuilder
from tilefit.schedule.nest import Nest


def heap_sort(builder: KernelBuilder, nest: Nest, row: Index) -> None:
    """The nest's axes are the rows, the rank that is stored, and the position of a key."""
    _, ranks, positions = (axis.extent for axis in nest.axes)
    heap = _Heap(builder, nest, row)
    for rank in builder.loop("rank", ranks):
        heap.put(index_value(rank), index_value(rank))
    for done in builder.loop("node", ranks // 2):
        node = index_value(ranks // 2 - 1 - done)
        heap.sink(heap.get(node), node, ranks)
    root = const(0, I64)
    for position in builder.loop("key", positions, ranks, positions * minimum(ranks, 1)):
        item = index_value(position)
        builder.branch(heap.before(item, heap.get(root)), partial(heap.sink, item, root, ranks))
    for done in builder.loop("rank", ranks, 1):
        last = index_value(ranks - done)
        item = heap.get(last)
        heap.put(last, heap.get(root))
        heap.sink(item, root, ranks - done)


class _Heap:
    """Holds positions. The root is the one that comes last in sorted order."""

    def __init__(self, builder: KernelBuilder, nest: Nest, row: Index) -> None:
        self.builder = builder
        rows, self.rank, self.position = nest.axes
        self.slot, self.key = (substitute(term, {rows: row}) for term in (nest.store, nest.body))

    def _slot(self, node: Scalar) -> Read:
        place = substitute(self.slot, {self.rank: Dynamic(node, self.rank.extent)})
        assert isinstance(place, Read)
        return place

    def get(self, node: Scalar) -> Scalar:
        return self.builder.let("item", self._slot(node))

    def put(self, node: Scalar, item: Scalar) -> None:
        self.builder.add(Write(self._slot(node), item))

    def before(self, first: Scalar, second: Scalar) -> Scalar:
        at = ({self.position: Dynamic(item, self.position.extent)} for item in (first, second))
        left, right = (substitute(self.key, place) for place in at)
        return (left < right) | apply("eq", left, right) & (first < second)

    def sink(self, item: Scalar, start: Scalar, size: Index) -> None:
        """Put `item` at `start` or, moving greater children up, below it."""
        builder = self.builder
        hole, end = builder.let("hole", start), builder.let("end", index_value(size))

        def descend() -> None:
            left = builder.let("left", hole * 2 + 1)
            right = builder.let("right", apply("min", left + 1, end - 1))
            child = builder.let(
                "child", select(self.before(self.get(left), self.get(right)), right, left)
            )
            greater = self.get(child)

            def move_up() -> None:
                self.put(hole, greater)
                builder.assign(hole, child)

            builder.branch(
                self.before(item, greater), move_up, lambda: builder.assign(end, const(0, I64))
            )

        for _ in builder.loop("level", interval(self.rank.extent)[1].bit_length()):
            builder.branch(hole * 2 + 1 < end, descend)
        self.put(hole, item)
