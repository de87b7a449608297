"""A GPU kernel's code, with what was read back from it.

Each GPU back end has `codegen.start(kernel, target, dump)`. That returns at once, with a function
that waits for the `Binary`.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import TypeAlias

Dump: TypeAlias = Callable[[str, Callable[[], str]], None]  # a suffix, and the text for --dump-ir


@dataclass(frozen=True)
class Binary:
    """A figure that the code cannot tell is None."""

    suffix: str
    content: bytes
    shared_bytes: int
    workgroup: tuple[int, int, int]
    registers: int | None = None
    spill_bytes: int | None = None
    stack_bytes: int | None = None
    features: tuple[str, ...] = ()  # what a device needs beyond its back end's least
