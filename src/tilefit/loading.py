"""Puts a module on a device. The simulator is one, which the runtime itself cannot know."""

from __future__ import annotations

from dataclasses import replace
from typing import TYPE_CHECKING, Any

from tilefit.artifact.contents import Contents
from tilefit.errors import Error
from tilefit.runtime import abi, devices, system
from tilefit.runtime.cpu import CpuModule
from tilefit.runtime.parameters import Parameters

if TYPE_CHECKING:
    from tilefit.runtime.gpu.device import Device
    from tilefit.runtime.gpu.module import GpuModule


def _simulator(contents: Contents) -> Device:
    from tilefit.reference.simulator.device import SimulatorDevice
    from tilefit.targets import gpu

    header = contents.header
    # A target that was read from a Vulkan device has no row of its own.
    target = gpu.WITH_RELATIVES.get(header.target, gpu.TARGETS["vulkan:lavapipe"])
    limits: dict[str, Any] = {
        field: header.limits[name] for name, field in gpu.LIMITS.items() if name in header.limits
    }
    return SimulatorDevice(replace(target, **limits))


def open_module(
    contents: Contents,
    device: str | None = None,
    threads: int | None = None,
    keep_on_device: bool = False,
    parameters: Parameters | None = None,
) -> CpuModule | GpuModule:
    system.check_supported()
    header = contents.header
    if not 1 <= header.abi <= abi.VERSION:
        raise Error(f"the module is from {header.producer}, which is too new; upgrade tilefit")
    name = devices.choose(header, device)
    values = (parameters or Parameters()).find(header.parameters)
    if name == "cpu":
        return CpuModule(contents, threads, values)
    # A CPU's caller does not wait for these.
    from tilefit.runtime.gpu.fit import check_fit
    from tilefit.runtime.gpu.module import GpuModule

    if name == "simulator":
        return GpuModule(contents, _simulator(contents), keep_on_device, values)
    opened = devices.open_device(name)
    check_fit(header, opened)
    return GpuModule(contents, opened, keep_on_device, values)
