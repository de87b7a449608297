"""A GPU kernel as a SPIR-V binary."""

from __future__ import annotations

from collections.abc import Callable

from tilefit.backends.binary import Binary, Dump
from tilefit.backends.spirv.kernel import kernel_module
from tilefit.backends.spirv.readback import listing, read_back
from tilefit.ir.kernel import Kernel
from tilefit.targets.gpu import GpuTarget


def start(kernel: Kernel, target: GpuTarget, dump: Dump) -> Callable[[], Binary]:
    """No other process is involved, so the work is done by the time this returns."""
    content = kernel_module(kernel, target)
    dump("spv.txt", lambda: listing(content))
    binary = read_back(content)
    return lambda: binary
