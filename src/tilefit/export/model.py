"""One node as a model of its own."""

from __future__ import annotations

from tilefit.ir.graph import Node


def model_of(node: Node) -> str:
    return ""
