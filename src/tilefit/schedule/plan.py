"""What every schedule offers the planner."""

from __future__ import annotations

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import ClassVar, Generic, TypeAlias, TypeVar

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
        """What tells it from its family's other plans for the nest. Tuning files hold the names."""

    @property
    def key(self) -> PlanKey:
        return PlanKey(self.family, self.parameters(), self.is_fallback)

    @abstractmethod
    def describe(self) -> str: ...

    @property
    def label(self) -> str:
        return self.describe() + " (fallback)" * self.is_fallback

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
