"""What a module holds, and how its header is written as JSON."""

from __future__ import annotations

from dataclasses import asdict, dataclass, fields
from functools import cached_property
from typing import Any

from tilefit.artifact.expressions import Decoder, Encoder
from tilefit.ir.control import Function
from tilefit.ir.program import Entry, Signature


@dataclass(frozen=True)
class KernelReport:
    """What a function of the binary uses. A figure that the target cannot tell is None."""

    name: str
    plan: str
    stack_bytes: int | None
    fallback: bool = False
    scratch_bytes: int = 0
    launches: int = 0
    sources: tuple[str, ...] = ()
    shared_bytes: int | None = None
    registers: int | None = None
    spill_bytes: int | None = None
    workgroup: tuple[int, int, int] | None = None


@dataclass(frozen=True)
class Header:
    producer: str
    target: str
    architecture: str
    features: tuple[str, ...]
    limits: dict[str, int | None]
    abi: int
    symbols: dict[str, int]  # where the runtime enters the image
    functions: tuple[Function, ...]
    entries: tuple[Entry, ...]  # one for each graph that the functions call
    kernels: tuple[KernelReport, ...]

    @cached_property
    def signatures(self) -> tuple[Signature, ...]:
        return tuple(map(Signature.of, self.functions))

    @property
    def scratch_bytes(self) -> int:
        """What each thread needs."""
        return max(kernel.scratch_bytes for kernel in self.kernels)


@dataclass(frozen=True)
class Contents:
    header: Header
    image: bytes  # linked code
    objects: dict[str, bytes]  # the same code as the back end gave it, for `inspect --extract`
    weights: memoryview


def encode_header(header: Header) -> dict[str, Any]:
    encode = Encoder()
    return {field.name: getattr(header, field.name) for field in fields(header)} | {
        "functions": encode(header.functions),
        "entries": encode(header.entries),
        "kernels": [asdict(kernel) for kernel in header.kernels],
    }


def decode_header(data: dict[str, Any]) -> Header:
    decode = Decoder()
    kernels = (kernel | {"sources": tuple(kernel["sources"])} for kernel in data["kernels"])
    decoded: dict[str, Any] = {
        "features": tuple(data["features"]),
        "functions": decode(data["functions"]),
        "entries": decode(data["entries"]),
        "kernels": tuple(KernelReport(**kernel) for kernel in kernels),
    }
    return Header(**data | decoded)
