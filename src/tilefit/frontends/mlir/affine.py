"""Affine maps, as functions on indices."""

from __future__ import annotations

import operator
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

from tilefit.ir import index as ix
from tilefit.ir.limits import MOST_AFFINE_TOKENS
from tilefit.ops.builder import fail
from tilefit.wording import quote

_MAP = re.compile(r"affine_map<\s*\(([^)]*)\)\s*+(?:\[([^\]]*)\])?\s*+->\s*\((.*)\)\s*>", re.DOTALL)
_TOKEN = re.compile(r"[\w$.]+|\S")

Operations = Mapping[str, Callable[[Any, Any], Any]]

ON_INDICES: Operations = {
    "+": operator.add,
    "-": operator.sub,
    "*": operator.mul,
    "floordiv": ix.floordiv,
    "ceildiv": ix.ceildiv,
    "mod": ix.mod,
}


@dataclass(frozen=True)
class AffineMap:
    """Each result is a number, (position of an argument,) or (operator, left, right)."""

    arguments: int
    results: tuple[Any, ...]

    def __call__(self, values: Sequence[Any], operations: Operations) -> list[Any]:
        if len(values) != self.arguments:
            fail(f"an affine map of {self.arguments} dimensions is given {len(values)}")

        def value(tree: Any) -> Any:
            if isinstance(tree, int):
                return tree
            return values[tree[0]] if len(tree) == 1 else operations[tree[0]](*map(value, tree[1:]))

        return [value(result) for result in self.results]


def affine_map(attribute: object) -> AffineMap:
    return _parse(str(attribute))


@lru_cache(maxsize=1024)
def _parse(text: str) -> AffineMap:
    if len(_TOKEN.findall(text)) > MOST_AFFINE_TOKENS:
        fail(f"an affine map has more than {MOST_AFFINE_TOKENS} tokens")
    if (match := _MAP.fullmatch(text)) is None:
        fail(f"{quote(text)} is not an affine map")
    names = re.findall(r"[\w$.]+", f"{match[1]} {match[2] or ''}")
    tokens = ["", *reversed(_TOKEN.findall(match[3]))]

    def chain(operand: Callable[[], Any], *operators: str) -> Any:
        tree = operand()
        while tokens[-1] in operators:
            tree = (tokens.pop(), tree, operand())
        return tree

    def atom() -> Any:
        token = tokens.pop()
        if token == "-":
            return ("*", atom(), -1)
        if token in names:
            return (names.index(token),)
        if re.fullmatch(r"[0-9]{1,18}", token):
            return int(token)
        if token != "(":
            found = quote(token) if token else "nothing"
            fail(f"an affine map has {found} where it needs an argument, or a number below 10^18")
        tree = expression()
        return tree if tokens.pop() == ")" else fail(f"{quote(text)} lacks a ')'")

    def expression() -> Any:
        return chain(lambda: chain(atom, "*", "floordiv", "ceildiv", "mod"), "+", "-")

    results = []
    while tokens and tokens[-1]:
        results.append(expression())
        if tokens.pop() not in (",", ""):
            fail(f"{quote(text)} is not an affine map")
    return AffineMap(len(names), tuple(results))
