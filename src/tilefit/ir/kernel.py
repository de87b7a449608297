"""The kernel level: structured loops over vectors, on flat buffers."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

from tilefit.ir.cached import cached_property
from tilefit.ir.dtypes import BOOL, DType
from tilefit.ir.index import Axis, Index, Symbol
from tilefit.ir.scalar import Scalar
from tilefit.ir.term import Term, find


@dataclass(frozen=True)
class Buffer:
    """A parameter, a view, or `size` elements of a thread's scratch memory."""

    name: str
    dtype: DType
    size: int | None = None

    @property
    def bytes(self) -> int:
        assert self.size is not None
        return -(-self.size * self.dtype.size // 64) * 64


@dataclass(frozen=True, eq=False)
class Register(Scalar):
    """A variable. It lives from its first `Assign` to the end of that statement's block."""

    name: str
    type: DType
    width: int

    @property
    def dtype(self) -> DType:
        return self.type

    @property
    def lanes(self) -> int:
        return self.width

    @cached_property
    def free(self) -> frozenset[Term]:
        return frozenset((self,))


@dataclass(frozen=True, eq=False)
class Read(Scalar):
    """`width` consecutive elements. A lane whose mask is false touches no memory and gives 0."""

    buffer: Buffer
    address: Index
    width: int
    mask: Scalar | None

    @property
    def dtype(self) -> DType:
        return self.buffer.dtype.compute

    @property
    def lanes(self) -> int:
        return self.width

    @property
    def children(self) -> Sequence[Term | int]:
        return (self.address,) if self.mask is None else (self.address, self.mask)

    def rebuild(self, children: Sequence[Any]) -> Scalar:
        mask = None if self.mask is None else children[1]
        return Read(self.buffer, children[0], self.width, mask)


@dataclass(frozen=True, eq=False)
class Stack(Scalar):
    """A vector made of one-lane values."""

    values: tuple[Scalar, ...]

    @property
    def dtype(self) -> DType:
        return self.values[0].dtype

    @property
    def lanes(self) -> int:
        return len(self.values)

    @property
    def children(self) -> Sequence[Scalar]:
        return self.values

    def rebuild(self, children: Sequence[Any]) -> Scalar:
        return Stack(tuple(children))


@dataclass(frozen=True, eq=False)
class Shuffle(Scalar):
    """The chosen lanes of a vector."""

    value: Scalar
    picks: tuple[int, ...]

    @property
    def dtype(self) -> DType:
        return self.value.dtype

    @property
    def lanes(self) -> int:
        return len(self.picks)

    @property
    def children(self) -> Sequence[Scalar]:
        return (self.value,)

    def rebuild(self, children: Sequence[Any]) -> Scalar:
        return Shuffle(children[0], self.picks)


@dataclass(frozen=True, eq=False)
class LanesBelow(Scalar):
    """A mask that is true in the first `count` lanes. Any count will do."""

    count: Index
    width: int

    @property
    def dtype(self) -> DType:
        return BOOL

    @property
    def lanes(self) -> int:
        return self.width

    @property
    def children(self) -> Sequence[Index]:
        return (self.count,)

    def rebuild(self, children: Sequence[Any]) -> Scalar:
        return LanesBelow(children[0], self.width)


@dataclass(frozen=True)
class Assign:
    register: Register
    value: Scalar


@dataclass(frozen=True)
class Write:
    """Stores `value` where `place` would read."""

    place: Read
    value: Scalar


@dataclass(frozen=True)
class View:
    """Names `source` from `offset` on; or `otherwise`, if there is a condition and it fails."""

    view: Buffer
    source: Buffer
    offset: Index
    condition: Scalar | None = None
    otherwise: Buffer | None = None


@dataclass(frozen=True)
class Prefetch:
    """A hint, so the address may lie anywhere."""

    buffer: Buffer
    address: Index


@dataclass(frozen=True)
class Fault:
    """Makes the call end in this error. The kernel itself goes on."""

    message: str


@dataclass(frozen=True)
class For:
    axis: Axis
    start: Index
    stop: Index
    body: list[Statement]


@dataclass(frozen=True)
class If:
    condition: Scalar
    body: list[Statement]
    otherwise: list[Statement]


Statement: TypeAlias = Assign | Write | View | Prefetch | Fault | For | If


@dataclass(frozen=True, eq=False)
class Kernel:
    """`body` runs once for each value of `task`, in any order and on any thread."""

    name: str
    parameters: tuple[Buffer, ...]
    scratch: tuple[Buffer, ...]
    task: Axis
    body: list[Statement]
    cycles: Index  # a rough count for all tasks, to tell whether more threads would pay
    plan: str
    fallback: bool

    @property
    def scratch_bytes(self) -> int:
        return sum(buffer.bytes for buffer in self.scratch)

    @cached_property
    def symbols(self) -> list[Symbol]:
        used = [term for statement in statements(self.body) for term in expressions(statement)]
        return sorted(find(Symbol, *used), key=str)


def statements(block: Sequence[Statement]) -> Iterator[Statement]:
    """Every statement, nested ones too."""
    for statement in block:
        yield statement
        if isinstance(statement, For | If):
            yield from statements(statement.body)
        if isinstance(statement, If):
            yield from statements(statement.otherwise)


def expressions(statement: Statement) -> Sequence[Term | int]:
    """What a statement itself evaluates."""
    match statement:
        case Assign(_, value) | If(value):
            return (value,)
        case Write(place, value):
            return place, value
        case View(_, _, offset, condition):
            return (offset,) if condition is None else (offset, condition)
        case Prefetch(_, address):
            return (address,)
        case For(_, start, stop):
            return start, stop
    return ()
