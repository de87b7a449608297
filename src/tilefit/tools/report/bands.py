"""Cuts a sheet into bands of rows, which the page lays out one by one as they come into view.

The layout library takes seconds over some hundreds of boxes, and overflows the stack on thousands.
Its work also grows with the rows that edges pass, so the longest edges are named, not drawn.
"""

from __future__ import annotations

from collections import Counter, defaultdict
from typing import NamedTuple

from tilefit.tools.report.drawing import Sheet

MOST_IN_A_ROW = 10
MOST_SIDE_BY_SIDE = 20  # edges
LONGEST_EDGE = 48  # in rows
SHORT_EDGE, MOST_LONG_EDGES = 8, 3  # a mask that every layer reads has more
BAND_SIZE = 120  # boxes, and edges for each row that they pass


class Bands(NamedTuple):
    rows: list[int]  # of each box
    starts: list[int]  # the first row of each band, and then the end of the last
    far: list[int]  # the edges that are not drawn


def _depths(sheet: Sheet) -> list[int]:
    """As early as can be, and then later wherever that makes the edges no longer in sum."""
    sources: list[list[int]] = [[] for _ in sheet.boxes]
    targets: list[list[int]] = [[] for _ in sheet.boxes]
    for edge in sheet.edges:
        sources[edge.target].append(edge.source)
        targets[edge.source].append(edge.target)
    depths = [0] * len(sheet.boxes)
    for box, before in enumerate(sources):
        depths[box] = max((depths[source] + 1 for source in before), default=0)
    for box in sorted(range(len(depths)), key=lambda box: -depths[box]):
        if targets[box] and len(targets[box]) >= len(sources[box]):
            depths[box] = min(depths[target] for target in targets[box]) - 1
    return depths


def _rows(sheet: Sheet) -> list[int]:
    levels = defaultdict(list)
    for box, depth in enumerate(_depths(sheet)):
        levels[depth].append(box)
    rows, row = [0] * len(sheet.boxes), -1
    for _, boxes in sorted(levels.items()):
        for place, box in enumerate(boxes):
            row += place % MOST_IN_A_ROW == 0
            rows[box] = row
    return rows


def cut_into_bands(sheet: Sheet) -> Bands:
    rows = _rows(sheet)
    count = max(rows, default=-1) + 1
    entering, far = [0] * count, []  # how many edges come down to each row
    spans = [range(rows[edge.source] + 1, rows[edge.target] + 1) for edge in sheet.edges]
    long_edges = Counter(
        edge.source for edge, span in zip(sheet.edges, spans, strict=True) if len(span) > SHORT_EDGE
    )
    for number, span in sorted(enumerate(spans), key=lambda item: len(item[1])):
        is_one_of_many = long_edges[sheet.edges[number].source] > MOST_LONG_EDGES
        longest = SHORT_EDGE if is_one_of_many else LONGEST_EDGE
        if len(span) > longest or any(entering[row] >= MOST_SIDE_BY_SIDE for row in span):
            far.append(number)
        else:
            for row in span:
                entering[row] += 1
    widths, starts, size, row = Counter(rows), [0], 0, 0
    while row < count:
        size += widths[row] + entering[row]
        if size > BAND_SIZE:
            later_half = range(row, (starts[-1] + row) // 2, -1)
            row, size = min(later_half, key=entering.__getitem__), 0
            starts.append(row)
        else:
            row += 1
    return Bands(rows, [*starts, count], sorted(far))
