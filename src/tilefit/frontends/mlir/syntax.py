"""What the parser makes: operations in MLIR's generic shape, and the items that spell them."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

from tilefit.ir.cached import cached_property


class Word(str):
    """A keyword, a type, a sign or a `#` attribute, with any `<...>` that follows it."""


class Number(str):
    """A literal as it is written. Its type decides what it means."""


class Ref(str):
    """The name of a value, such as `x` for `%x`, or `x#1`."""


@dataclass(frozen=True)
class Group:
    """What stands between round or square brackets."""

    bracket: str
    items: list[Any]


@dataclass(frozen=True, eq=False)
class Dense:
    """A tensor attribute, still as text: the content of `dense<...>`, or another `kind`."""

    kind: str
    content: memoryview
    type: str = ""


@dataclass
class Region:
    arguments: list[tuple[Ref, str]] = field(default_factory=list)  # each with its type
    operations: list[Operation] = field(default_factory=list)

    @cached_property
    def readers(self) -> dict[str, list[Operation]]:
        """For each value, the op of each of its uses, here or in a region within."""
        found: dict[str, list[Operation]] = {}
        for operation in (inner for outer in self.operations for inner in outer.walk()):
            for name in operation.operands:
                found.setdefault(name, []).append(operation)
        return found


@dataclass(eq=False)
class Operation:
    name: str
    offset: int
    results: list[str]
    operands: list[Ref] = field(default_factory=list)
    attributes: dict[str, Any] = field(default_factory=dict)
    regions: list[Region] = field(default_factory=list)
    types: list[str] = field(default_factory=list)  # all that it spells out; those of results last
    declares_results: bool = False  # whether an arrow shows which they are
    start: int = 0  # of its text, where its results stand; `offset` is that of its name
    end: int = 0  # where the next token starts
    keywords: list[str] = field(default_factory=list)  # the words of a custom form that are left

    @property
    def has_body(self) -> bool:
        return any(region.operations for region in self.regions[:1])

    def walk(self) -> Iterator[Operation]:
        yield self
        for region in self.regions:
            for operation in region.operations:
                yield from operation.walk()


DYNAMIC = -(2**63)  # in a list of static numbers, the next operand gives this one


def is_parameter(item: object) -> bool:
    return type(item) is Word and item.startswith(
        ("#flow.parameter.named", "#stream.parameter.named")
    )


def is_word(item: Any, *texts: str) -> bool:
    return type(item) is Word and item in texts


def split(items: Sequence[Any]) -> list[list[Any]]:
    """The parts between commas."""
    parts: list[list[Any]] = [[]]
    for item in items:
        if is_word(item, ","):
            parts.append([])
        else:
            parts[-1].append(item)
    return parts if items else []
