"""What a GPU driver offers the runtime. Vulkan, CUDA, ROCm and the simulator each implement it."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from tilefit.artifact.contents import Contents
from tilefit.errors import Error
from tilefit.ir.dtypes import Array
from tilefit.targets.gpu import GpuTarget


class OutOfMemoryError(Error):
    """The device refused an allocation. Freeing cached memory may help."""


@dataclass(frozen=True, eq=False)
class Memory:
    """One allocation. Only its device knows what the handle is."""

    size: int
    handle: Any


class Span(NamedTuple):
    """Bytes of an allocation. A kernel may read them up to the next multiple of 16, and the first
    16 even of an empty span, so the allocation reaches that far.
    """

    memory: Memory
    offset: int
    size: int


class Run(NamedTuple):
    """One launch, with every size known."""

    kernel: str
    groups: int  # at least 1; the device folds them into as many grid axes as it needs
    buffers: tuple[Span, ...]  # one for each parameter; only the first is written
    symbols: tuple[int, ...]


class Recording(ABC):
    """Launches that run in order, each seeing what the earlier ones wrote."""

    @abstractmethod
    def replay(self) -> float | None:
        """Runs them and waits. Gives the seconds that the device took, if it can tell."""

    @abstractmethod
    def release(self) -> None: ...


class Kernels(ABC):
    """A module's kernels, on a device."""

    @abstractmethod
    def record(self, runs: Sequence[Run], fault: Span) -> Recording:
        """A kernel that meets a `Fault` stores its code in the 32-bit word at `fault`."""

    @abstractmethod
    def release(self) -> None: ...


class Device(ABC):
    """Several threads may use one device at once. Each transfer is done when its call returns."""

    name: str  # as the driver gives it
    target: GpuTarget  # what the device really offers
    largest_allocation: int

    @abstractmethod
    def allocate(self, size: int) -> Memory: ...

    @abstractmethod
    def free(self, memory: Memory) -> None: ...

    @abstractmethod
    def upload(self, span: Span, data: Array) -> None:
        """`data` is `span.size` contiguous bytes, as is `into` below."""

    @abstractmethod
    def download(self, span: Span, into: Array) -> None: ...

    @abstractmethod
    def load(self, contents: Contents) -> Kernels:
        """The caller has checked the kernels against `target`."""
