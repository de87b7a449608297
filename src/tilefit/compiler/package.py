"""Links the compiled code, and describes it in a module's header."""

from __future__ import annotations

from collections import defaultdict

from tilefit.artifact.contents import Contents, Header, KernelReport
from tilefit.backends.cpu.link import link
from tilefit.backends.cpu.objects import ObjectFile
from tilefit.compiler.fitting import OverLimitError
from tilefit.ir.control import Unit
from tilefit.ir.program import Launch, Program
from tilefit.runtime import abi
from tilefit.targets.cpu import CpuTarget
from tilefit.version import __version__

_MOST_SOURCES = 32


def _reports(programs: list[Program], frames: dict[str, int]) -> list[KernelReport]:
    launches: defaultdict[str, list[Launch]] = defaultdict(list)
    for launch in (launch for program in programs for launch in program.launches):
        launches[launch.kernel.name].append(launch)
    reports = []
    for name, frame in frames.items():
        if name not in launches:
            reports.append(
                KernelReport(
                    name, "entry" if name.startswith(abi.ENTRY_PREFIX) else "thread pool", frame
                )
            )
            continue
        first, count = launches[name][0], len(launches[name])
        sources = tuple(origin.label for origin in first.origins[:_MOST_SOURCES])
        kernel = first.kernel
        reports.append(
            KernelReport(
                name, kernel.plan, frame, kernel.fallback, kernel.scratch_bytes, count, sources
            )
        )
    return reports


def package(
    unit: Unit,
    programs: list[Program],
    objects: dict[str, ObjectFile],
    weights: memoryview,
    target: CpuTarget,
) -> Contents:
    frames = {name: size for file in objects.values() for name, size in file.frames.items()}
    for name, frame in frames.items():
        if frame > target.stack_limit:
            raise OverLimitError.of(name, frame, target)
    image, starts = link(list(objects.values()))
    header = Header(
        producer=f"tilefit {__version__}",
        target=target.name,
        architecture=target.architecture,
        features=target.features,
        limits={"shared": None, "stack": target.stack_limit},
        abi=abi.VERSION,
        symbols={
            name: starts[name] for name in (abi.WORKER, *map(abi.entry_name, range(len(programs))))
        },
        functions=tuple(unit.functions),
        entries=tuple(program.entry for program in programs),
        kernels=tuple(_reports(programs, frames)),
    )
    return Contents(header, image, {f"{n}.o": file.content for n, file in objects.items()}, weights)
