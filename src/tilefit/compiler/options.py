"""Checks the user's choice of target, limits and shapes."""

from __future__ import annotations

import difflib
import operator
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from tilefit.errors import Error, quote
from tilefit.runtime import host
from tilefit.targets.cpu import TARGETS, CpuTarget

_LIMITS = ("shared", "stack")


def _count(value: Any, subject: str) -> int:
    try:
        if not isinstance(value, bool) and operator.index(value) >= 0:
            return operator.index(value)
    except TypeError:
        pass
    raise Error(f"{subject} must be a whole number from 0 up, not {quote(value)}")


def resolve_target(name: str, limits: Mapping[str, int]) -> CpuTarget:
    if name != "cpu" and name not in TARGETS:
        close = difflib.get_close_matches(str(name), ["cpu", *TARGETS], n=1)
        hint = (
            f"did you mean {close[0]}?" if close else f"the targets are cpu, {', '.join(TARGETS)}"
        )
        raise Error(f"unknown target {quote(name)}; {hint}")
    target = host.best_target() if name == "cpu" else TARGETS[name]
    for key in limits:
        if key not in _LIMITS:
            raise Error(f"unknown limit {quote(key)}; the limits are {' and '.join(_LIMITS)}")
    # A CPU kernel uses no shared memory, so it meets any limit on that.
    counts = {key: _count(value, f"the {key} limit") for key, value in limits.items()}
    return replace(target, stack_limit=counts.get("stack", target.stack_limit))


def resolve_shapes(shapes: Mapping[str, Sequence[int]]) -> dict[str, tuple[int, ...]]:
    resolved = {}
    for name, shape in shapes.items():
        if not hasattr(shape, "__iter__") or isinstance(shape, str):
            raise Error(f"the shape of {quote(name)} must be a sequence of extents")
        resolved[name] = tuple(_count(n, f"an extent of {quote(name)}") for n in shape)
    return resolved
