"""Records each node's kind, once its body and its layouts are settled."""

from __future__ import annotations

from dataclasses import replace

from tilefit.ir.graph import Compute, Graph
from tilefit.ir.patterns.attention import is_attention
from tilefit.ir.patterns.contraction import match_contraction
from tilefit.ir.patterns.rows import as_row_or_map


def classify(graph: Graph) -> Graph:
    return graph.map(_classified)


def _classified(node: Compute) -> Compute:
    if is_attention(node.body):
        return replace(node, kind="attention")
    return replace(node, kind="contraction") if match_contraction(node) else as_row_or_map(node)
