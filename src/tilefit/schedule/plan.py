"""Plans, which schedules offer, and candidates, which are plans as a planner has ranked them."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import chain, zip_longest
from typing import Any, ClassVar, Generic, NamedTuple, TypeAlias, TypeVar

from tilefit.artifact.tuning import PlanKey
from tilefit.ir.index import Axis, Index
from tilefit.ir.kernel import Buffer, Kernel
from tilefit.schedule.builder import KernelBuilder
from tilefit.schedule.nest import Nest

Parameters: TypeAlias = dict[str, int | str]
Builder = TypeVar("Builder", bound=KernelBuilder)


@dataclass(frozen=True)
class Plan(ABC, Generic[Builder]):
    """One way to run a nest: a schedule family with its tile sizes."""

    family: ClassVar[str]  # in tuning files
    nest: Nest

    @property
    def is_fallback(self) -> bool:
        """Whether this is its family's plain plan, which needs next to nothing."""
        return False

    def scratch(self) -> tuple[Buffer, ...]:
        """The planner sums these and the kernel allocates them, so the two cannot disagree.

        Their sizes depend on the tiles, and never grow with the tensors.
        """
        return ()

    @property
    def scratch_bytes(self) -> int:
        return sum(buffer.bytes for buffer in self.scratch())

    @abstractmethod
    def parameters(self) -> Parameters:
        """What distinguishes it within its family. Tuning files store the keys, so they stay."""

    @property
    def key(self) -> PlanKey:
        return PlanKey(self.family, self.parameters(), self.is_fallback)

    @abstractmethod
    def describe(self) -> str: ...

    @property
    def label(self) -> str:
        return f"{self.describe()} (fallback)" if self.is_fallback else self.describe()

    @abstractmethod
    def cycles(self) -> Index:
        """Roughly how long one thread would take."""

    @abstractmethod
    def emit(self, builder: Builder) -> None: ...

    @abstractmethod
    def kernel(self, name: str) -> Kernel: ...

    def build(self, name: str, builder: Builder, thread: Axis | None = None) -> Kernel:
        self.emit(builder)
        return Kernel(
            name,
            self.nest.buffers,
            self.scratch(),
            builder.task,
            builder.body,
            self.cycles(),
            self.describe(),
            self.is_fallback,
            thread,
            guard=self.nest.guard,
            results=self.nest.results,
        )


AnyPlan = TypeVar("AnyPlan", bound=Plan[Any], covariant=True)
PLAIN = "plain"  # the last tier


class Excess(NamedTuple):
    budget: str
    need: int
    limit: int


def over(budget: str, need: int | None, limit: int) -> tuple[Excess, ...]:
    """The excess, or nothing if the need fits."""
    return (Excess(budget, need, limit),) if need and need > limit else ()


@dataclass(frozen=True)
class Candidate(Generic[AnyPlan]):
    """Any plan of one tier comes before those of the next. Within a tier, cycles decide."""

    plan: AnyPlan
    tier: str
    cycles: float | None = None
    excess: tuple[Excess, ...] = ()  # it fits if there is none


def round_robin(*streams: Iterable[Candidate[AnyPlan]]) -> Iterator[Candidate[AnyPlan]]:
    """Interleaves the streams, so that a search that ends early has seen every kind."""
    return filter(None, chain.from_iterable(zip_longest(*streams)))


def distinct(candidates: Iterable[Candidate[AnyPlan]]) -> Iterator[Candidate[AnyPlan]]:
    """The first candidate of each key."""
    keys = set()
    for each in candidates:
        if (key := each.plan.key) not in keys:
            keys.add(key)
            yield each
