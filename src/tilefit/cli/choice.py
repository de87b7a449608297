"""What `inspect --kernel` prints: why a kernel has its plan."""

from __future__ import annotations

from tilefit.artifact.contents import Contents, KernelReport


def print_choice(contents: Contents, kernel: KernelReport) -> None:
    print(kernel.plan)


def choice_as_json(contents: Contents, kernel: KernelReport) -> object:
    return {"name": kernel.name}
