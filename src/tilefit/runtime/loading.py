"""Puts a module on a device."""

from __future__ import annotations

from typing import TYPE_CHECKING

from tilefit.artifact import abi
from tilefit.artifact.contents import Contents
from tilefit.errors import Error
from tilefit.runtime import devices
from tilefit.runtime.cpu.module import CpuModule
from tilefit.runtime.os.system import check_supported
from tilefit.runtime.parameters import Parameters

if TYPE_CHECKING:
    from tilefit.runtime.gpu.module import GpuModule


def open_module(
    contents: Contents,
    device: str | None = None,
    threads: int | None = None,
    keep_on_device: bool = False,
    parameters: Parameters | None = None,
) -> CpuModule | GpuModule:
    check_supported()
    header = contents.header
    if not 1 <= header.abi <= abi.VERSION:
        raise Error(f"the module is from {header.producer}, which is too new; upgrade tilefit")
    name = devices.choose(header, device)
    bindings = (parameters or Parameters()).find(header.parameters)
    if name == "cpu":
        return CpuModule(contents, threads, bindings)
    # A CPU's caller does not wait for these.
    from tilefit.runtime.gpu.fit import check_fit
    from tilefit.runtime.gpu.module import GpuModule

    if name == "simulator":
        from tilefit.runtime.simulator.device import simulator_for

        return GpuModule(contents, simulator_for(header), keep_on_device, bindings)
    opened = devices.open_device(name)
    check_fit(header, opened)
    return GpuModule(contents, opened, keep_on_device, bindings)
