"""The program level: a signature, and kernel launches on places in memory."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property
from typing import Literal

from tilefit.errors import Location
from tilefit.ir.dtypes import DType, type_text
from tilefit.ir.graph import Requirement
from tilefit.ir.index import Index, Shape, Symbol
from tilefit.ir.kernel import Kernel


@dataclass(frozen=True)
class Port:
    """An input or a result."""

    name: str
    dtype: DType
    shape: Shape

    @property
    def type_text(self) -> str:
        return type_text(self.shape, self.dtype)


@dataclass(frozen=True)
class Signature:
    """All that a caller needs. Each symbol is an extent of some input."""

    names: tuple[str, ...]
    inputs: tuple[Port, ...]
    outputs: tuple[Port, ...]
    requirements: tuple[Requirement, ...]
    arena_bytes: Index

    @cached_property
    def symbols(self) -> list[Symbol]:
        extents = (extent for port in self.inputs for extent in port.shape)
        return list(dict.fromkeys(extent for extent in extents if isinstance(extent, Symbol)))


@dataclass(frozen=True)
class Place:
    """Where a tensor lives: the nth input or output, or so many bytes into a region."""

    region: Literal["input", "output", "weights", "arena"]
    position: Index


@dataclass(frozen=True)
class Launch:
    kernel: Kernel
    arguments: tuple[Place, ...]
    origins: tuple[Location, ...]


@dataclass(frozen=True)
class Program:
    signature: Signature
    launches: list[Launch]

    @cached_property
    def kernels(self) -> list[Kernel]:
        return list(dict.fromkeys(launch.kernel for launch in self.launches))
