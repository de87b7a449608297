"""What the shrinker needs of a file format: the types of values, constants, and a writer."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from tilefit.frontends.tree import Operation, Region
from tilefit.ir.dtypes import Array
from tilefit.tools.shrink.constants import Use


class Names:
    """Gives each value a name that no other has: its own, where that is free."""

    def __init__(self) -> None:
        self._taken: set[str] = set()
        self._counts: defaultdict[str, int] = defaultdict(int)

    def fresh(self, wanted: str) -> str:
        name = wanted
        stem = f"v{wanted}" if wanted[:1].isdigit() else wanted  # MLIR has %1, but no %1_1
        while name in self._taken:
            self._counts[wanted] += 1
            name = f"{stem}_{self._counts[wanted]}"
        self._taken.add(name)
        return name


@dataclass(frozen=True)
class ValueType:
    text: str
    is_static: bool  # then a constant can stand for the value
    is_passable: bool = True  # then an input can, as it cannot for a list of sizes
    shape: tuple[int, ...] | None = None  # if it is fixed, though the type leaves it open


@dataclass
class Inference:
    """What importing a model shows of its values. A list, for one, is imported but has no type."""

    types: dict[str, ValueType] = field(default_factory=dict)
    imported: set[str] = field(default_factory=set)


class Format(ABC):
    suffix: str
    infers_results = False  # whether it can write a result whose type is not known
    inlines = False  # whether each call gives way to its function's ops

    def value_name(self, name: str) -> str:
        """The nearest name that the format allows."""
        return name

    def result_name(self, position: int, value: str) -> str:
        return value

    def inlined(self, call: Operation) -> Region:
        """The body of the function. Only a format that `inlines` is asked."""
        raise NotImplementedError

    @abstractmethod
    def infer(
        self,
        operations: list[Operation],
        weights: Mapping[str, Operation],
        shapes: Mapping[str, Sequence[int]],
    ) -> Inference:
        """As far as the importer gets, since the fault may be in it."""

    @abstractmethod
    def is_literal(self, array: Array, type_: str, uses: Sequence[Use]) -> bool: ...

    @abstractmethod
    def constant(
        self, name: str, type_: str, array: Array | None, original: Operation | None, names: Names
    ) -> list[Operation]:
        """The ops that define it. Without an array, its elements are made up."""

    @abstractmethod
    def write(self, operations: list[Operation], names: Names) -> bytes:
        """A file with these globals and functions, and with no weight that their ops hold."""
