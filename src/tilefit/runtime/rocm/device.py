"""AMD's HIP runtime."""

from __future__ import annotations

import ctypes
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from tilefit.artifact.contents import KernelReport
from tilefit.errors import Error
from tilefit.runtime.gpu.device import Device
from tilefit.runtime.streams.device import open_on
from tilefit.runtime.streams.driver import Driver, DriverError, Function, Launch
from tilefit.targets.gpu import TARGETS, GpuTarget

_RENAMED = {
    "CtxSynchronize": "DeviceSynchronize",
    "DeviceGetCount": "GetDeviceCount",
    "EventCreate": "EventCreateWithFlags",
    "GraphInstantiate": "GraphInstantiateWithFlags",
    "LaunchKernel": "ModuleLaunchKernel",
    "MemAlloc": "Malloc",
    "MemFree": "Free",
    "StreamCreate": "StreamCreateWithFlags",
}
# Unlisted chips that have the instructions of a listed one.
_RELATIVES = {
    "rocm:gfx1030": ("gfx1031", "gfx1032", "gfx1033", "gfx1034", "gfx1035", "gfx1036"),
    "rocm:gfx1100": ("gfx1101", "gfx1102", "gfx1103", "gfx1150", "gfx1151", "gfx1152", "gfx1153"),
    "rocm:gfx1201": ("gfx1200",),
}


class _Hip(Driver):
    backend, vendor, requirement = "rocm", "AMD", "ROCm"
    # Earlier releases of the package cannot give a graph's node its dependencies.
    package, module = "hip-python 10 or later", "rocm.bindings.hip"
    object_suffix, dlpack_type = ".hsaco", 10
    remedy_for_old_driver = "install ROCm 6 or later"

    def spelling(self, name: str) -> str:
        return f"hip{_RENAMED.get(name, name)}"

    def call(self, name: str, *arguments: Any) -> Any:
        try:
            return super().call(name, *arguments)
        except DriverError:
            self.api.hipGetLastError()  # or PyTorch would take it for one of its own
            raise

    def name(self, number: int) -> str:
        return str(self.call("GetDeviceProperties", number).name)

    def memory_bytes(self, number: int) -> int:
        return int(self.call("GetDeviceProperties", number).totalGlobalMem)

    def target(self, number: int) -> GpuTarget:
        """An HSACO runs only on its own chip, so an unlisted one keeps its name."""
        properties = self.call("GetDeviceProperties", number)
        chip = properties.gcnArchName.partition(":")[0]  # gfx90a:sramecc+:xnack-
        own = f"rocm:{chip}"
        row = TARGETS.get(next((n for n, chips in _RELATIVES.items() if chip in chips), own))
        if row is None:
            known = ", ".join(row.chip for row in TARGETS.values() if row.backend == "rocm")
            problem = f"{properties.name} is {chip}, which is unlike any of {known}"
            raise Error(f"{problem}; use --target vulkan")
        # On RDNA, HIP counts pairs of compute units.
        units = properties.multiProcessorCount * (2 if row.subgroup == 32 else 1)
        return replace(
            row,
            name=own,
            shared_limit=properties.sharedMemPerBlock,
            thread_limit=properties.maxThreadsPerBlock,
            machine=row.machine._replace(units=units),
        )

    @contextmanager
    def current(self, number: int) -> Iterator[None]:
        before = self.call("GetDevice")
        self.call("SetDevice", number)
        try:
            yield
        finally:
            self.call("SetDevice", before)

    def runs(self, chip: str, compiled_for: str) -> bool:
        return compiled_for == chip

    def load(self, code: bytes, kernel: KernelReport) -> Function:
        module = self.call("ModuleLoadData", code)
        try:
            return Function(module, code, self.call("ModuleGetFunction", module, kernel.name), 0)
        except DriverError:
            self.call("ModuleUnload", module)
            raise

    def add_node(self, graph: Any, launch: Launch, after: Any) -> Any:
        node, function = self.api.hipKernelNodeParams(), launch.function
        node.func, node.sharedMemBytes = int(function.handle), function.dynamic_shared_bytes
        node.gridDim.x, node.gridDim.y, node.gridDim.z = launch.grid
        node.blockDim.x, node.blockDim.y, node.blockDim.z = launch.block
        node.kernelParams = launch.arguments.ctypes.data
        before = ctypes.c_void_p(0 if after is None else int(after))
        count = int(after is not None)
        return self.call("GraphAddKernelNode", graph, count * ctypes.addressof(before), count, node)

    def check_shared(self) -> None:
        """Some PyTorch wheels bring their own HIP, to which this one's streams mean nothing."""
        with suppress(OSError):
            maps = Path("/proc/self/maps").read_text(errors="replace")
            if len(copies := set(re.findall(r"/.*/libamdhip64\.so\S*", maps))) > 1:
                remedy = "set ROCM_PATH to the folder above the `lib` that the other library uses"
                raise Error(f"HIP is loaded twice, from {' and '.join(sorted(copies))}; {remedy}")


def open_device(number: int | None) -> Device:
    return open_on(_Hip(), number)


def list_devices() -> list[str]:
    return _Hip().names()
