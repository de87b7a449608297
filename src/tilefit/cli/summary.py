"""What `inspect` prints about a whole module, as text or as JSON."""

from __future__ import annotations

import math
from dataclasses import asdict
from typing import Any

from tilefit.artifact.contents import Contents, Header, KernelReport
from tilefit.cli.tables import print_table
from tilefit.errors import quote
from tilefit.ir.index import Index, maximum
from tilefit.ir.program import Port
from tilefit.runtime.devices import GPU_BACKENDS


def _arena_bytes(contents: Contents) -> Index:
    return maximum(0, *(entry.arena_bytes for entry in contents.header.entries))


def as_json(contents: Contents) -> dict[str, Any]:
    def ports(listed: tuple[Port, ...]) -> list[dict[str, str]]:
        return [{"name": port.name, "type": port.type_text} for port in listed]

    header = contents.header
    arena = _arena_bytes(contents)
    return {
        "producer": header.producer,
        "target": header.target,
        "limits": header.limits,
        "functions": [
            {"names": each.names, "inputs": ports(each.inputs), "outputs": ports(each.outputs)}
            for each in header.signatures
        ],
        "weight_bytes": len(contents.weights),
        "arena_bytes": arena if isinstance(arena, int) else None,
        "arena_formula": str(arena),
        "scratch_bytes": header.scratch_bytes,
        "kernels": [asdict(kernel) for kernel in header.kernels],
    }


def sources_text(kernel: KernelReport) -> str:
    others = [source.partition(" ")[0] for source in kernel.sources[1:]]
    return " + ".join([*kernel.sources[:1], *others[:4], *["..."] * (len(others) > 4)])


def print_summary(contents: Contents) -> None:
    header = contents.header
    print(f"target   {header.target}, compiled by {header.producer}")
    for signature in header.signatures:
        print(f"function {' or '.join(map(quote, signature.names))}")
        for kind, ports in (("input ", signature.inputs), ("result", signature.outputs)):
            for port in ports:
                print(f"  {kind} {quote(port.name)}: {port.type_text}")
    arena = _arena_bytes(contents)
    print(
        f"arena    {f'{arena:,} B' if isinstance(arena, int) else 'grows with the dynamic extents'}"
    )
    print(f"weights  {len(contents.weights):,} B")
    (_print_gpu_kernels if header.architecture in GPU_BACKENDS else _print_cpu_kernels)(header)


def plan_text(kernel: KernelReport) -> str:
    return kernel.plan + " (fallback)" * kernel.fallback


def _print_gpu_kernels(header: Header) -> None:
    def figure(value: int | None) -> int | str:
        return "unknown" if value is None else value

    largest = max((kernel.shared_bytes or 0 for kernel in header.kernels), default=0)
    print(f"shared   {largest:,} B in the largest kernel, of {header.limits['shared']:,} B allowed")
    if needs := sorted({feature for kernel in header.kernels for feature in kernel.features}):
        print(f"features {', '.join(needs)}")
    print()
    columns = "launches", "workgroup", "shared", "registers", "spills", "plan", "first used for"
    print_table(
        ("kernel", *columns),
        (
            (
                k.name,
                k.launches,
                math.prod(k.workgroup or ()),
                *map(figure, (k.shared_bytes, k.registers, k.spill_bytes)),
                plan_text(k),
                sources_text(k),
            )
            for k in header.kernels
        ),
    )


def _print_cpu_kernels(header: Header) -> None:
    print(f"scratch  {header.scratch_bytes:,} B for each thread")
    largest = max(kernel.stack_bytes or 0 for kernel in header.kernels)
    print(f"stack    {largest:,} B in the largest frame, of {header.limits['stack']:,} B allowed\n")
    print_table(
        ("kernel", "launches", "stack", "plan", "first used for"),
        (
            (k.name, k.launches or "", k.stack_bytes or 0, plan_text(k), sources_text(k))
            for k in header.kernels
        ),
    )
