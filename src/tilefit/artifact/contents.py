"""What a module holds, and how its header is written as JSON."""

from __future__ import annotations

from dataclasses import asdict, dataclass
from typing import Any

from tilefit.ir import index as ix
from tilefit.ir.dtypes import BY_NAME
from tilefit.ir.graph import Requirement
from tilefit.ir.index import Index
from tilefit.ir.program import Port, Signature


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
    signatures: tuple[Signature, ...]  # the nth is entered at the nth of `entries`
    entries: tuple[int, ...]
    kernels: tuple[KernelReport, ...]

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


_OPERATORS: dict[str, Any] = {
    "floordiv": ix.floordiv,
    "mod": ix.mod,
    "min": ix.minimum,
    "max": ix.maximum,
    "broadcast": ix.broadcast,
    "add": lambda *parts: ix.total(parts),
    "mul": lambda *factors: ix.product(factors),
}


def _encode_index(index: Index) -> Any:
    """A number, a symbol's name, or a list of an operator and its operands."""
    if isinstance(index, int | ix.Symbol):
        return index if isinstance(index, int) else index.name
    if isinstance(index, ix.Sum):
        return ["add", *(["mul", k, *map(_encode_index, atoms)] for atoms, k in index.items)]
    assert isinstance(index, ix.Division | ix.Choice), index
    return [type(index).__name__.lower(), *map(_encode_index, index.children)]


def _decode_index(data: Any) -> Index:
    if isinstance(data, int | str):
        return data if isinstance(data, int) else ix.Symbol(data)
    result: Index = _OPERATORS[data[0]](*map(_decode_index, data[1:]))
    return result


def _encode_signature(signature: Signature) -> dict[str, Any]:
    def port(port: Port) -> dict[str, Any]:
        shape = [_encode_index(extent) for extent in port.shape]
        return {"name": port.name, "type": port.dtype.name, "shape": shape}

    def requirement(need: Requirement) -> dict[str, Any]:
        extents = [_encode_index(extent) for extent in need.extents]
        return {"zero": _encode_index(need.violation), "message": need.message, "extents": extents}

    return {
        "names": signature.names,
        "inputs": [port(each) for each in signature.inputs],
        "outputs": [port(each) for each in signature.outputs],
        "requirements": [requirement(each) for each in signature.requirements],
        "arena_bytes": _encode_index(signature.arena_bytes),
    }


def _decode_signature(data: dict[str, Any]) -> Signature:
    def port(data: dict[str, Any]) -> Port:
        return Port(data["name"], BY_NAME[data["type"]], tuple(map(_decode_index, data["shape"])))

    def requirement(data: dict[str, Any]) -> Requirement:
        extents = tuple(map(_decode_index, data["extents"]))
        return Requirement(_decode_index(data["zero"]), data["message"], extents)

    return Signature(
        tuple(data["names"]),
        tuple(map(port, data["inputs"])),
        tuple(map(port, data["outputs"])),
        tuple(map(requirement, data["requirements"])),
        _decode_index(data["arena_bytes"]),
    )


def encode_header(header: Header) -> dict[str, Any]:
    return vars(header) | {
        "signatures": [_encode_signature(signature) for signature in header.signatures],
        "kernels": [asdict(kernel) for kernel in header.kernels],
    }


def decode_header(data: dict[str, Any]) -> Header:
    decoded: dict[str, Any] = {
        "features": tuple(data["features"]),
        "entries": tuple(data["entries"]),
        "signatures": tuple(map(_decode_signature, data["signatures"])),
        "kernels": tuple(
            KernelReport(**k | {"sources": tuple(k["sources"])}) for k in data["kernels"]
        ),
    }
    return Header(**data | decoded)
