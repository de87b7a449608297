"""The op tree: a source model in MLIR's generic shape, whatever its format.

Values go by name, and types by their text in MLIR. A type that the file leaves open is "". Each op
comes after those that define its operands, and sees the values of the regions around it.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Literal, TypeAlias

from tilefit.errors import Location
from tilefit.ir.cached import cached_property
from tilefit.ir.dtypes import BY_NUMPY_NAME, Array

if TYPE_CHECKING:
    from tilefit.frontends.options import ImportOptions
    from tilefit.ir.control import Unit

# All that the tools need to know of an op.
Role: TypeAlias = Literal[
    "op",  # any regions that it has are scalar bodies
    "view",
    "constant",
    "control",  # a branch or a loop, whose regions hold ops on tensors
    "call",
    "load",  # of a global
    "store",
    "terminator",  # the last op of a region, whose operands are the region's results
    "entry",  # a function that users can call
    "function",
    "initializer",  # a function that gives globals their first values
    "global",
]

NOWHERE = Location("", "")


@dataclass(eq=False, slots=True)
class Operation:
    name: str
    operands: list[str] = field(default_factory=list)  # "" stands for one that is left out
    results: list[str] = field(default_factory=list)  # likewise
    types: Sequence[str] = ()  # those of the results come last
    attributes: dict[str, Any] = field(default_factory=dict)  # Python's values, or `Elements`
    regions: Sequence[Region] = ()
    role: Role = "op"
    symbol: str = ""  # the function or the global that it defines or refers to
    location: Location = NOWHERE
    form: Any = None  # how the file spells it, which only the code for that format reads

    @property
    def result_types(self) -> list[str]:
        missing = [""] * len(self.results)
        return [*missing, *self.types][len(self.types) :]

    @property
    def has_body(self) -> bool:
        return bool(self.regions and self.regions[0].operations)

    def walk(self) -> Iterator[Operation]:
        yield self
        for region in self.regions:
            yield from region.walk()


@dataclass(eq=False)
class Region:
    arguments: list[tuple[str, str]] = field(default_factory=list)  # each with its type
    operations: list[Operation] = field(default_factory=list)
    name: str = ""

    @property
    def inputs(self) -> list[tuple[str, str]]:
        """The arguments, but for those that a constant here gives a default."""
        defaults = {name for op in self.operations if op.role == "constant" for name in op.results}
        return [(name, type_) for name, type_ in self.arguments if name not in defaults]

    @property
    def outputs(self) -> list[str]:
        has_end = self.operations and self.operations[-1].role == "terminator"
        return self.operations[-1].operands if has_end else []

    @cached_property
    def users(self) -> dict[str, list[Operation]]:
        """For each value, the op of each of its uses, here or in a region within."""
        found: dict[str, list[Operation]] = {}
        for operation in self.walk():
            for name in operation.operands:
                found.setdefault(name, []).append(operation)
        return found

    def walk(self) -> Iterator[Operation]:
        for operation in self.operations:
            yield from operation.walk()


class SourceModel(ABC):
    """A tree, and the importer of the ops in it."""

    sigil = ""  # what the file writes before the name of a value

    def __init__(self, name: str, operations: list[Operation]) -> None:
        self.name = name  # of the file, for messages
        self.operations = operations  # its functions and globals

    @abstractmethod
    def lower(self, options: ImportOptions) -> Unit: ...

    @abstractmethod
    def supports(self, operation: Operation) -> bool: ...

    @abstractmethod
    def with_types(self, shapes: Mapping[str, Sequence[int]]) -> list[Operation]:
        """The operations, with the types that follow from the file and the inputs' shapes."""

    def title(self, operation: Operation) -> str:
        """What users call the op."""
        return operation.name


def tensor_type(extents: Iterable[object] | None, element: object) -> str:
    """An extent that is no `int` is dynamic. Without extents, the rank is unknown."""
    sizes = ["*x"] if extents is None else [f"{n}x" if type(n) is int else "?x" for n in extents]
    return f"tensor<{''.join(sizes)}{element}>"


class TensorType(str):
    """A type's text, with what MLIR cannot spell: extents may have names."""

    element: str
    extents: tuple[int | str | None, ...] | None

    def __new__(cls, extents: Iterable[int | str | None] | None, element: str) -> TensorType:
        listed = None if extents is None else tuple(extents)
        self = super().__new__(cls, tensor_type(listed, element))
        self.element, self.extents = element, listed
        return self


class Elements(ABC):
    """A tensor attribute. Its data stays in the file until it is needed."""

    __slots__ = ()

    @property
    @abstractmethod
    def type(self) -> str: ...

    @abstractmethod
    def array(self) -> Array: ...

    def peek(self, most: int) -> Array | None:
        """The array, unless that would take decoding more than so many elements."""
        return self.array()


class ArrayElements(Elements):
    def __init__(self, array: Array) -> None:
        self._array = array

    @property
    def type(self) -> str:
        return TensorType(self._array.shape, BY_NUMPY_NAME[self._array.dtype.name].name)

    def array(self) -> Array:
        return self._array
