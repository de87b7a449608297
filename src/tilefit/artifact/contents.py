"""What a module holds. `records` says how that is stored."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Protocol

from tilefit.ir.cached import cached_property
from tilefit.ir.control import Function, State
from tilefit.ir.graph import Parameter
from tilefit.ir.program import Entry, Layout, Packing, Signature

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
    guard: str | None = None  # the extents for which it is launched, if not for all
    results: int = 1  # how many tensors it writes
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
    layouts: tuple[Layout, ...] = ()  # on a CPU: one for each function, if they are native code
    state: Mapping[str, State] = field(default_factory=dict)
    parameters: tuple[Parameter, ...] = ()
    packings: tuple[Packing, ...] = ()
    packed_bytes: int = 0  # what they fill of the weights' region. The module's own weights follow

    @cached_property
    def signatures(self) -> tuple[Signature, ...]:
        return tuple(Signature.of(function, self.state) for function in self.functions)

    @cached_property
    def scratch_bytes(self) -> int:
        """What each thread needs."""
        return max((kernel.scratch_bytes for kernel in self.kernels), default=0)


class Streamed(Protocol):
    """Weights that are too large to be put together before they are needed."""

    def __len__(self) -> int: ...

    def pieces(self) -> Iterator[memoryview]: ...

    def whole(self) -> memoryview: ...


@dataclass(frozen=True)
class Contents:
    header: Header
    image: bytes  # linked code, for a CPU
    objects: dict[str, bytes]  # as the back end gave them; a GPU's are KERNEL.spv, .ptx or .hsaco
    weights: memoryview | Streamed
    kernel_ir: Mapping[str, Kernel] = field(default_factory=dict)  # never stored; for the simulator
    notes: Mapping[str, bytes] = field(default_factory=dict)  # see `artifact.notes`

    def whole_weights(self) -> memoryview:
        return self.weights if isinstance(self.weights, memoryview) else self.weights.whole()

    def weights_in_pieces(self) -> Iterator[memoryview]:
        weights = self.weights
        return iter([weights]) if isinstance(weights, memoryview) else weights.pieces()
