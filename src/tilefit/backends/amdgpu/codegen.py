"""Sends a kernel to LLVM, links the result, and reads its metadata note."""

from __future__ import annotations

import io
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any, Literal

import msgpack
from elftools.elf.elffile import ELFFile

from tilefit.backends.amdgpu.dialect import AmdEmitter, wave_size
from tilefit.backends.amdgpu.elf import reading_elf
from tilefit.backends.amdgpu.link import link
from tilefit.backends.binary import Binary, Dump
from tilefit.backends.llvm import workers
from tilefit.ir.kernel import Kernel
from tilefit.targets.gpu import GpuTarget


def start(kernel: Kernel, target: GpuTarget, dump: Dump) -> Callable[[], Binary]:
    module = AmdEmitter(kernel, target).module()
    dump("ll", lambda: module)
    dump("s", lambda: assemble(module, target, "assembly").result().decode())
    code = assemble(module, target)
    return lambda: _read_back(link(code.result()))


def assemble(
    module: str, target: GpuTarget, form: Literal["object", "assembly"] = "object"
) -> Future[bytes]:
    # With registers of 16 bits, LLVM spends two moves where one byte permutation does.
    features = f"+wavefrontsize{wave_size(target)},-real-true16"
    return workers.assemble("amdgcn-amd-amdhsa", target.chip, module, features, form)


@reading_elf()
def _read_back(content: bytes) -> Binary:
    elf: Any = ELFFile(io.BytesIO(content))
    (note,) = elf.get_section_by_name(".note").iter_notes()
    (kernel,) = msgpack.unpackb(note["n_descdata"])["amdhsa.kernels"]
    x, y, z = kernel[".reqd_workgroup_size"]
    return Binary(
        "hsaco",
        content,
        shared_bytes=kernel[".group_segment_fixed_size"],
        workgroup=(x, y, z),
        registers=kernel[".vgpr_count"],
        # Scalar registers spill into lanes of vector ones, which are counted above.
        spill_bytes=4 * kernel[".vgpr_spill_count"],
        stack_bytes=kernel[".private_segment_fixed_size"],
    )
