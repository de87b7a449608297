"""Turns long scans and sorts into many short ones, and parallel steps that join them.

A GPU gives each line of a scan or sort one thread, so few long lines would leave it idle.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence

from tilefit.errors import Location
from tilefit.ir.address import axes_over
from tilefit.ir.dtypes import I32, I64, DType
from tilefit.ir.evaluation import estimate
from tilefit.ir.graph import Graph, Node, Tensor, plain_compute
from tilefit.ir.index import Index
from tilefit.ir.rounding import ceil_div
from tilefit.ir.scalar import Apply, Scalar, apply, cast, dynamic, index_value, select, within
from tilefit.ir.serial import Argument, Scan, Sort

_BLOCK = 32
_LONG = 8 * _BLOCK
_ASSOCIATIVE = ("add", "mul", "min", "max", "and", "or", "xor")


class _Splitter:
    def __init__(self, many_lines: int) -> None:
        self.many_lines = many_lines
        self.nodes: list[Node] = []
        self.origins: tuple[Location, ...] = ()

    def define(self, result: Tensor, element: Callable[..., Scalar]) -> Tensor:
        body = element(*axes_over("i", result.shape))
        self.nodes.append(plain_compute(result, body, self.origins))
        return result

    def compute(
        self, dtype: DType, shape: Sequence[Index], element: Callable[..., Scalar]
    ) -> Tensor:
        return self.define(Tensor(dtype, tuple(shape)), element)

    def add(self, node: Node) -> Tensor:
        self.origins = node.origins
        if isinstance(node, Scan) and _associative_op(node) and self._is_long(node, node.axis):
            self._scan(node)
        elif (
            isinstance(node, Sort)
            and isinstance(node.result.shape[-1], int)
            and self._is_long(node, -1)
        ):
            self._sort(node)
        else:
            self.nodes.append(node)
        return node.result

    def _is_long(self, node: Scan | Sort, axis: int) -> bool:
        (source,) = node.operands
        length = source.shape[axis]
        if not isinstance(length, int) or length < _LONG or node.result.size == 0:
            return False
        return estimate(source.size) < self.many_lines * length

    def _scan(self, node: Scan) -> None:
        """Blocks are scanned side by side, then their totals, which later blocks take in."""
        (source,), axis = node.operands, node.axis
        dtype, length = source.dtype, source.shape[axis]
        blocks = ceil_div(estimate(length), _BLOCK)

        def at(indices: Sequence[Index], *middle: Index, count: int = 1) -> tuple[Index, ...]:
            return (*indices[:axis], *middle, *indices[axis + count :])

        def dealt(*indices: Index) -> Scalar:
            position = indices[axis + 1] * _BLOCK + indices[axis]
            return within([(position, length)], source[at(indices, position, count=2)], 0)

        def scanned(x: Tensor) -> Tensor:
            return self.add(Scan(Tensor(dtype, x.shape), (x,), node.origins, axis, node.combine))

        inside = scanned(self.compute(dtype, at(source.shape, _BLOCK, blocks), dealt))
        shape = at(source.shape, blocks)
        before = scanned(self.compute(dtype, shape, lambda *i: inside[at(i, _BLOCK - 1, i[axis])]))

        def joined(*indices: Index) -> Scalar:
            block = indices[axis] // _BLOCK
            own = inside[at(indices, indices[axis] % _BLOCK, block)]
            whole = apply(_associative_op(node), before[at(indices, block - 1)], own)
            return within([(block - 1, blocks)], whole, own)

        self.define(node.result, joined)

    def _sort(self, node: Sort) -> None:
        """Blocks are sorted side by side, then merged in pairs. No run keeps more than k."""
        (source,), wanted = node.operands, estimate(node.result.shape[-1])
        *lines, length = source.shape
        runs = 1 << (ceil_div(estimate(length), _BLOCK) - 1).bit_length()

        def padded(*at: Index) -> Scalar:
            position = at[-2] * _BLOCK + at[-1]
            return within([(position, length)], source[*at[:-2], position], source.dtype.highest)

        blocks = self.compute(source.dtype, (*lines, runs, _BLOCK), padded)
        shape = (*lines, runs, min(wanted, _BLOCK))
        ranks = self.add(Sort(Tensor(I64, shape), (blocks,), node.origins, node.key))
        order = self.compute(I32, shape, lambda *at: cast(ranks[at], I32) + _word(at[-2] * _BLOCK))
        while runs := runs // 2:
            shape = (*lines, runs, min(wanted, 2 * estimate(order.shape[-1])))
            order = self.compute(I32, shape, _merger(order, source))
        self.define(node.result, lambda *at: cast(order[*at[:-1], 0, at[-1]], I64))


def _associative_op(node: Scan) -> str:
    combine = node.combine
    arguments = {Argument(number, combine.dtype) for number in (0, 1)}
    is_plain = isinstance(combine, Apply) and set(combine.operands) == arguments
    return (
        combine.op if isinstance(combine, Apply) and is_plain and combine.op in _ASSOCIATIVE else ""
    )


def _word(index: Index) -> Scalar:
    return cast(index_value(index), I32)


def _merger(order: Tensor, keys: Tensor) -> Callable[..., Scalar]:
    """Element n of two merged runs: a binary search finds how many before it are from the first."""
    length, size = estimate(order.shape[-1]), estimate(keys.shape[-1])

    def merged(*at: Index) -> Scalar:
        *line, pair, rank = at

        def item(side: int, number: Scalar) -> tuple[Scalar, Scalar]:
            inside = apply("min", apply("max", number, 0), length - 1)
            position = order[*line, 2 * pair + side, dynamic(cast(inside, I64), length)]
            key = keys[*line, dynamic(cast(apply("min", position, size - 1), I64), size)]
            return position, select(position < size, key, keys.dtype.highest)

        count = _word(rank)
        taken, most = apply("max", count - length, 0), apply("min", count, length)
        for bit in reversed(range(length.bit_length())):
            more = taken + (1 << bit)
            is_before = item(0, more - 1)[1] <= item(1, count - more)[1]
            taken = select((more <= most) & is_before, more, taken)
        (first, low), (second, high) = item(0, taken), item(1, count - taken)
        return select((taken < length) & ((count - taken >= length) | (low <= high)), first, second)

    return merged


def split_serial(graph: Graph, many_lines: int) -> Graph:
    splitter = _Splitter(many_lines)
    for node in graph.nodes:
        splitter.add(node)
    return graph.with_nodes(splitter.nodes)
