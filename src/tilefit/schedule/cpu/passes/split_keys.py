"""Cuts the keys of an attention with few queries into parts, which threads take side by side.

Each part leaves the state of its softmax, and a small kernel combines those. Where the count of
queries is dynamic, as in a decoder, that serves a single query, and the node itself serves more.
"""

from __future__ import annotations

import math
from dataclasses import replace

from tilefit.ir.address import volume
from tilefit.ir.dtypes import F32
from tilefit.ir.graph import Compute, Graph, Tensor
from tilefit.ir.guard import guards
from tilefit.ir.index import Axis, Index, at_most, ceildiv, minimum
from tilefit.ir.patterns.attention import Attention
from tilefit.ir.reduction import MAX, SOFTMAX, SUM, reduce, softmax_shift
from tilefit.ir.reindex import reindex
from tilefit.ir.scalar import Scalar, apply, const, index_value, select
from tilefit.ir.term import substitute
from tilefit.ops.program.extents import equal_when
from tilefit.schedule.math.elementary import power_of_two
from tilefit.schedule.softmax import halvings, with_state
from tilefit.transforms.outline import Outliner, rewrite_nodes

_PART_KEYS = 128  # about, until there are the most parts
_MOST_PARTS = 16  # so many cores take all that memory can give
_EVEN = 4  # the count of parts is a multiple, so that threads end together


def split_keys(graph: Graph) -> Graph:
    return rewrite_nodes(graph, _split)


def _split(node: Compute, outliner: Outliner) -> Compute:
    if node.kind != "attention":
        return node
    attention = Attention.of(node.body, node.axes)
    if attention.has_few_queries:
        return _in_parts(node, outliner)
    tokens = [axis for axis in attention.rows if not isinstance(axis.extent, int)]
    cases = guards(volume(tokens), 1)
    if not cases or equal_when(volume(tokens), volume(attention.keys)):
        return node  # a single query would have a single key
    several = replace(node, result=replace(node.result), guard=cases[0])
    outliner.nodes.append(several)
    one = reindex(node, dict.fromkeys(tokens, 0), ())
    return _in_parts(replace(one, base=several.result, guard=cases[1]), outliner)


def _in_parts(node: Compute, outliner: Outliner) -> Compute:
    attention = Attention.of(node.body, node.axes)
    keys = volume(attention.keys)
    if len(attention.keys) != 1 or at_most(keys, _PART_KEYS):
        return node
    part = Axis("part", minimum(_EVEN * ceildiv(keys, _EVEN * _PART_KEYS), _MOST_PARTS))
    rows, columns = (*attention.batch, *attention.rows), attention.columns

    def stored(body: Scalar, axes: tuple[Axis, ...]) -> Compute:
        result = Tensor(F32, tuple(axis.extent for axis in axes))
        return Compute(result, axes, axes, body, node.origins, guard=node.guard)

    # A part gives its largest score, its sum of weights, and its mean, which cannot overflow.
    pick = Axis("pick", 3)
    values = _of_part(attention, part), const(1, F32), attention.value
    largest, total, weighted = (reduce(SOFTMAX, attention.keys, values, n) for n in range(3))
    state = select(index_value(pick) < 2, total, select(total <= 0, 0, weighted / total))
    state = select(index_value(pick) < 1, largest, state)
    axes = (*attention.batch, part, *attention.rows, pick, *columns)
    states = replace(stored(state, axes), kind="attention")
    mean = states.result[axes]
    largest, total = (substitute(mean, {pick: n} | dict.fromkeys(columns, 0)) for n in (0, 1))
    overall = stored(reduce(MAX, [part], (largest,)), rows)
    outliner.nodes += [states, overall]

    halved, top = halvings(attention), overall.result[rows]
    share = total * apply("exp", largest - softmax_shift(top)) * power_of_two(-halved)
    terms = share, share * substitute(mean, {pick: 2})
    sums = (reduce(SUM, [part], (term,)) for term in terms)
    return replace(node, body=with_state(node.body, (top, *sums), halved), kind="map")


def _of_part(attention: Attention, part: Axis) -> Scalar:
    """The score, with a band that leaves one part of the keys that the queries see."""
    first, stop = attention.keys_of_all_rows()
    size = ceildiv(stop - first, part.extent)
    place: Index = attention.keys[0] - first - part * size
    score = select(index_value(place) < 0, -math.inf, attention.score)
    return select(index_value(place - size) < 0, score, -math.inf)
