"""What a module holds, and how its header is written as JSON."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import asdict, dataclass, field, fields
from typing import TYPE_CHECKING, Any

from tilefit.artifact.expressions import Decoder, Encoder
from tilefit.artifact.typed import check_type, expect, shown
from tilefit.ir.cached import cached_property
from tilefit.ir.control import Function
from tilefit.ir.program import Entry, Signature
from tilefit.wording import quote

if TYPE_CHECKING:
    from tilefit.ir.kernel import Kernel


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
    tuned: bool = False
    # The rest is for GPUs: what the kernel needs of a device, and how it is called.
    subgroup: int = 1  # the fewest threads that a subgroup may have
    matrix: str | None = None  # its matrix instruction, which needs subgroups of just that size
    features: tuple[str, ...] = ()
    parameters: int = 0
    paged: tuple[int, ...] = ()  # the parameters that are bound in pages of the binding limit
    faults: tuple[str, ...] = ()


@dataclass(frozen=True)
class Header:
    producer: str
    target: str
    architecture: str  # a CPU's, or else vulkan, cuda or rocm
    features: tuple[str, ...]
    limits: dict[str, int | None]
    abi: int
    symbols: dict[str, int]  # where the runtime enters the image
    functions: tuple[Function, ...]
    entries: tuple[Entry, ...]  # one for each graph that the functions call
    kernels: tuple[KernelReport, ...]
    precise: bool = False
    scratch_limit: int | None = None  # on a CPU: a thread's share of the caches

    @cached_property
    def signatures(self) -> tuple[Signature, ...]:
        return tuple(map(Signature.of, self.functions))

    @cached_property
    def scratch_bytes(self) -> int:
        """What each thread needs."""
        return max((kernel.scratch_bytes for kernel in self.kernels), default=0)


@dataclass(frozen=True)
class Contents:
    header: Header
    image: bytes  # linked code, for a CPU
    objects: dict[str, bytes]  # as the back end gave them; a GPU's are KERNEL.spv, .ptx or .hsaco
    weights: memoryview
    kernel_ir: Mapping[str, Kernel] = field(default_factory=dict)  # never stored; for the simulator
    notes: Mapping[str, bytes] = field(default_factory=dict)  # see `artifact.notes`


def encode_header(header: Header) -> dict[str, Any]:
    encode = Encoder()
    return {part.name: getattr(header, part.name) for part in fields(header)} | {
        "functions": encode(header.functions),
        "entries": encode(header.entries),
        "kernels": [asdict(kernel) for kernel in header.kernels],
    }


def _record(kind: type[Any], data: dict[str, Any]) -> Any:
    """The check of types reports a field that is missing."""
    names = {part.name: part.default for part in fields(kind)}
    for name in data:
        expect(name in names, f"the key {quote(name)} is unknown; a newer tilefit may know it")
    given = {name: tuple(x) if type(x) is list else x for name, x in data.items()}
    return kind(**{name: given.get(name, default) for name, default in names.items()})


def decode_header(data: dict[str, Any]) -> Header:
    """Text that `inspect` prints is made safe here. A fault's must stay, as its code is a hash."""
    decode = Decoder()
    check_type(data.get("kernels"), list[dict[str, object]], "kernels")
    kernels = (shown(x) | {"faults": x.get("faults", ())} for x in data["kernels"])
    plain = {name: x for name, x in data.items() if name not in ("functions", "entries", "kernels")}
    decoded = {name: decode(data.get(name)) for name in ("functions", "entries")}
    decoded["kernels"] = [_record(KernelReport, kernel) for kernel in kernels]
    header: Header = _record(Header, shown(plain) | decoded)
    check_type(header, Header, "header")
    return header
