"""Sorts 64-bit integers in place with a bitonic network, whose time does not depend on the data.

Every step puts the smaller item at the lower index. So the count need not be a power of two: the
missing items act as infinities. Items move in tiles of a few vectors, and merges go depth first,
which suits every level of cache.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from tilefit.ir.dtypes import BOOL, I64
from tilefit.ir.kernel import Buffer, LanesBelow, Read, Shuffle, Stack, Write
from tilefit.ir.scalar import Scalar, apply, const, select
from tilefit.schedule.builder import KernelBuilder, offset


def _halvings(size: int) -> list[int]:
    return [size >> n for n in range(1, size.bit_length())]


@dataclass(frozen=True)
class Network:
    lanes: int
    vectors: int  # in a tile

    @property
    def tile(self) -> int:
        return self.lanes * self.vectors

    @property
    def spare(self) -> Buffer:
        """Stands in for a last tile that is not whole, so that no step needs a mask."""
        return Buffer("spare", I64, self.tile)

    def sort(self, builder: KernelBuilder, items: Buffer, count: Scalar) -> None:
        shift = self.tile.bit_length() - 1
        whole = builder.let("whole", count >> shift)
        tiles = builder.let("tiles", (count + (self.tile - 1)) >> shift)

        def tile(number: Scalar) -> list[Read]:
            return self._places(
                builder.view(items, offset(number << shift), number < whole, self.spare)
            )

        ends = []
        for place in self._places(self.spare):
            at = offset(whole << shift) + place.address
            mask = LanesBelow(offset(count) - at, self.lanes)
            ends.append((place, Read(items, at, self.lanes, mask), mask))
        for place, end, mask in ends:
            builder.add(Write(place, select(mask, end, I64.highest)))
        sizes = [2 * half for half in reversed(_halvings(self.tile))]
        for number in builder.counted("tile", tiles):
            self._steps(
                builder, tile(number), [d for n in sizes for d in (n - 1, *_halvings(n // 2))]
            )
        run = builder.let("run", const(1, I64))
        for _ in builder.repeat(run < tiles):
            for number in builder.counted("tile", tiles):
                # Each part of the merge that starts at this tile is cut in two, the largest first.
                marked = number | run << 1
                half = builder.let("half", (marked & -marked) >> 1)
                for _ in builder.repeat(half > 0):
                    middle = builder.let("middle", number + half)
                    pairs = apply("min", half, tiles - middle)
                    for _ in builder.when(apply("eq", half, run)):
                        for n in builder.counted("pair", apply("max", pairs, 0)):
                            both = tile(middle - 1 - n) + tile(middle + n)
                            self._steps(builder, both, [2 * self.tile - 1])
                    for _ in builder.when(half < run):
                        for n in builder.counted("pair", apply("max", pairs, 0)):
                            self._steps(builder, tile(number + n) + tile(middle + n), [self.tile])
                    builder.assign(half, half >> 1)
                self._steps(builder, tile(number), _halvings(self.tile))
            builder.assign(run, run << 1)
        for place, end, _mask in ends:
            builder.add(Write(end, place))

    def _places(self, tile: Buffer) -> list[Read]:
        return [Read(tile, n * self.lanes, self.lanes, None) for n in range(self.vectors)]

    def _steps(self, builder: KernelBuilder, places: list[Read], steps: Sequence[int]) -> None:
        """A step compares and exchanges the items at `i` and `i ^ step`, for every `i`."""
        values = [builder.let("items", place) for place in places]
        for step in steps:
            across, within = divmod(step, self.lanes)
            picks = tuple(lane ^ within for lane in range(self.lanes))

            def turned(value: Scalar, picks: tuple[int, ...] = picks) -> Scalar:
                return Shuffle(value, picks) if picks[0] else value

            for n, own in enumerate(values):
                if not across:
                    upper = Stack(tuple(const(x < lane, BOOL) for lane, x in enumerate(picks)))
                    builder.assign(own, select((own < turned(own)) ^ upper, own, turned(own)))
                elif n < n ^ across:
                    other = builder.let("other", turned(values[n ^ across]))
                    builder.assign(values[n ^ across], turned(apply("max", own, other)))
                    builder.assign(own, apply("min", own, other))
        for place, value in zip(places, values, strict=True):
            builder.add(Write(place, value))
