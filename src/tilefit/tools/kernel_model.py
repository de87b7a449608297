"""A module's kernels as models that compile on their own."""

from __future__ import annotations

from tilefit.artifact.contents import Contents, KernelReport
from tilefit.artifact.notes import read_note


def kernel_model(contents: Contents, kernel: KernelReport) -> str:
    return str(read_note(contents, "models")[kernel.name])
