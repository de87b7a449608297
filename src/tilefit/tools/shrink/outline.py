"""A model as ops and the values between them, whatever its format, and the ways to cut it."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass, field

from tilefit.errors import Location
from tilefit.ir.cached import cached_property


@dataclass(eq=False)
class Op:
    """An op in a branch or a loop can go while that stays, and can stay while that goes."""

    places: list[Location]  # its own, and then those of the ops in its scalar body
    parent: Op | None
    results: list[str] = field(default_factory=list)
    uses: list[str] = field(default_factory=list)  # with what its blocks yield
    arguments: list[str] = field(default_factory=list)  # of its blocks
    needs: list[Op] = field(default_factory=list)  # as a call needs its function
    is_closed: bool = False  # as a function is: what is inside cannot see the model's inputs
    is_helper: bool = False  # as a list of sizes is: it stays only while another op needs it

    def ancestors(self) -> Iterator[Op]:
        if self.parent:
            yield self.parent
            yield from self.parent.ancestors()


@dataclass(frozen=True)
class Cut:
    """Some of a model's ops, and where the values come from that they use and do not define."""

    ops: tuple[Op, ...]
    inputs: tuple[str, ...]
    made_up: tuple[str, ...]  # constants with elements of our own
    literals: tuple[str, ...]  # constants that are no weights
    results: tuple[str, ...]


class Outline(ABC):
    """Each value has a name of its own, and constants are values without an op."""

    suffix: str

    def __init__(self) -> None:
        self.ops: list[Op] = []  # in order of use, each before those in its blocks
        self.outputs: set[str] = set()
        self.pairs: dict[str, str] = {}  # each input that is state, and what replaces it
        self.weights: set[str] = set()
        self.literals: set[str] = set()
        self.returnable: set[str] = set()
        self.passable: set[str] = set()  # the values that an input can stand for
        self.static: set[str] = set()  # those that a constant can stand for

    @abstractmethod
    def write(self, cut: Cut) -> bytes: ...

    def shapes(self, cut: Cut) -> dict[str, tuple[int, ...]]:
        """Those that the user fixed, as they apply to the cut's inputs, unless its types say so."""
        return {}

    def state(self, cut: Cut) -> dict[str, str]:
        """The user's pairs of which the cut has both halves, by its own names."""
        return {
            old: self._result_name(cut, new)
            for old, new in self.pairs.items()
            if old in cut.inputs and new in cut.results
        }

    def _result_name(self, cut: Cut, value: str) -> str:
        return value

    @cached_property
    def _producers(self) -> dict[str, Op]:
        return {name: op for op in self.ops for name in (*op.results, *op.arguments)}

    @cached_property
    def _users(self) -> dict[str, list[Op]]:
        users = defaultdict(list)
        for op in self.ops:
            for name in op.uses:
                users[name].append(op)
        return users

    @cached_property
    def constants(self) -> frozenset[str]:
        """The weights, and what is computed from constants alone."""
        found = self.weights | self.literals
        for op in self.ops:
            if found.issuperset(op.uses):
                found.update(op.results)
        return frozenset(found & self.static)

    def at(self, places: Iterable[Location]) -> list[Op]:
        wanted = set(places)
        return [op for op in self.ops if not wanted.isdisjoint(op.places)]

    def with_neighbours(self, ops: Collection[Op]) -> list[Op]:
        near = {*ops, *(op.parent for op in ops)}
        for op in ops:
            near.update(map(self._producers.get, op.uses))
            near.update(user for name in op.results for user in self._users[name])
        return [op for op in self.ops if op in near and (op in ops or not op.is_helper)]

    def _with_needed(self, chosen: Iterable[Op]) -> set[Op]:
        kept, pending = set[Op](), list(chosen)
        while pending:
            if (op := pending.pop()) not in kept:
                kept.add(op)
                tied = (name for name in op.uses if name not in self.passable)
                pending += [*op.needs, *filter(None, map(self._producers.get, tied))]
        return kept

    def cut(self, chosen: Iterable[Op], made_up: Collection[str] = ()) -> Cut:
        """The chosen ops and what they need. Weights are inputs, unless they are to be made up."""
        kept = self._with_needed(chosen)
        ops = tuple(op for op in self.ops if op in kept)
        is_made_up: dict[str, bool] = {}
        for op in ops:
            is_closed = any(x.is_closed and x in kept for x in (op, *op.ancestors()))
            for name in op.uses:
                if self._producers.get(name) not in kept:
                    is_made_up[name] = is_closed or name in made_up
        free = [name for name in is_made_up if name not in self.literals]
        return Cut(
            ops,
            inputs=tuple(name for name in free if not is_made_up[name]),
            made_up=tuple(name for name in free if is_made_up[name]),
            literals=tuple(name for name in is_made_up if name in self.literals),
            results=tuple(self._results(ops, kept)),
        )

    def _results(self, ops: Sequence[Op], kept: set[Op]) -> Iterator[str]:
        """A value that a removed op used stays stored, so that the rest fuses as it did."""
        for op in (op for op in ops if kept.isdisjoint(op.ancestors())):
            for name in (name for name in op.results if name in self.returnable):
                users = self._users[name]
                is_left = not op.is_helper and not kept.issuperset(users)
                if is_left or name in self.outputs or kept.isdisjoint(users):
                    yield name


class Names:
    """Gives each value a name that no other has: its own, where that is free."""

    def __init__(self) -> None:
        self._taken: set[str] = set()
        self._counts: defaultdict[str, int] = defaultdict(int)

    def fresh(self, wanted: str) -> str:
        name = wanted
        while name in self._taken:
            self._counts[wanted] += 1
            name = f"{'v' * wanted[:1].isdigit()}{wanted}_{self._counts[wanted]}"
        self._taken.add(name)
        return name
