"""Sends a kernel to LLVM, and its PTX on to ptxas."""

from __future__ import annotations

import os
import re
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from functools import cache

from tilefit.backends.binary import Binary, Dump
from tilefit.backends.llvm import workers
from tilefit.backends.ptx import ptxas
from tilefit.backends.ptx.dialect import DYNAMIC_SHARED, PtxEmitter
from tilefit.errors import InternalError
from tilefit.ir.kernel import Kernel
from tilefit.system.limits import cpu_allowance
from tilefit.targets.gpu import GpuTarget

# LLVM takes the oldest PTX that knows the chip. These two got their matrix instructions later.
_VERSIONS = {"sm_70": "+ptx64", "sm_75": "+ptx65"}
_SHARED = re.compile(rf"\.shared \.align \d+ \.b8 \S+\[(\d+)\]|{DYNAMIC_SHARED} (\d+)")


def start(kernel: Kernel, target: GpuTarget, dump: Dump) -> Callable[[], Binary]:
    module = PtxEmitter(kernel, target).module()
    dump("ll", lambda: module)
    version = _VERSIONS.get(target.chip, "")
    code = workers.assemble("nvptx64-nvidia-cuda", target.chip, module, version, "assembly")
    binary = _readers(os.getpid()).submit(_read_back, code, target.chip)

    def finish() -> Binary:
        dump("ptx", lambda: code.result().decode())
        return binary.result()

    return finish


@cache
def _readers(process: int) -> ThreadPoolExecutor:
    """Threads that wait for ptxas. A forked child has none of its parent's."""
    return ThreadPoolExecutor(cpu_allowance(), "tilefit-ptxas")


def _read_back(code: Future[bytes], chip: str) -> Binary:
    content = code.result()
    text = content.decode()
    if call := re.search(r"\.extern \.func .*?(\w+)\s*\($", text, re.MULTILINE):
        raise InternalError(f"the code calls {call[1]}, which nothing defines")
    block = re.search(r"\.reqntid (\d+), (\d+), (\d+)", text)
    assert block is not None
    x, y, z = map(int, block.groups())
    shared = sum(int(static or dynamic) for static, dynamic in _SHARED.findall(text))
    return Binary("ptx", content, shared, (x, y, z), *ptxas.usage(content, chip))
