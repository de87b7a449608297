"""Split-K: shares a contraction's reduction out between workgroups where its tiles are few."""

from __future__ import annotations

from dataclasses import replace

from tilefit.ir.address import outermost_first, points, unravel, volume
from tilefit.ir.graph import Compute, Graph
from tilefit.ir.index import Axis
from tilefit.ir.patterns.contraction import packed_contraction
from tilefit.ir.patterns.rows import as_row_or_map
from tilefit.ir.reduction import SUM, reduce
from tilefit.ir.rounding import ceil_div
from tilefit.ir.scalar import within
from tilefit.ir.term import rewrite, substitute
from tilefit.transforms.outline import Outliner, rewrite_nodes

_TILE = 64  # smaller tiles would fill the chip too, but load more for each multiply-add
_STEP = 64  # no plan steps further along K
_SHORTEST_PART = 256


def split_k(graph: Graph, units: int) -> Graph:
    """The parts' sums are stored. A map adds them up, and applies the epilogue."""

    def split(node: Compute, outliner: Outliner) -> Compute:
        if node.kind != "contraction":
            return node
        contraction = packed_contraction(node.body, node.axes)
        k, rows, columns = (
            volume(contraction.k_axes),
            points(contraction.rows),
            points(contraction.columns),
        )
        tiles = points(contraction.batch) * ceil_div(rows, _TILE) * ceil_div(columns, _TILE)
        if not isinstance(k, int) or not tiles:
            return node
        count = min(units // tiles, k // _SHORTEST_PART)
        if count < 2:
            return node
        exact = (n for n in range(count, count // 2, -1) if k % (n * _STEP) == 0)
        length = ceil_div(k, next(exact, count) * _STEP) * _STEP
        part, step = Axis("part", ceil_div(k, length)), Axis("step", length)
        position = part * length + step
        at = unravel(position, contraction.k_axes)
        lhs, rhs = (
            within([(position, k)], substitute(x, at), 0)
            for x in (contraction.lhs, contraction.rhs)
        )
        axes = (part, *outermost_first(node.axes, node.address))
        sums = outliner.store(
            reduce(SUM, [step], (lhs * rhs,)), axes, lambda n: replace(n, kind="contraction")
        )
        total = reduce(SUM, [part], (sums[axes],))
        return as_row_or_map(replace(node, body=rewrite(node.body, {contraction.total: total}.get)))

    return rewrite_nodes(graph, split)
