"""Contexts whose modules and functions are attributes."""

from __future__ import annotations

import os
from collections.abc import Callable, Sequence
from typing import Any

from tilefit.iree.runtime.errors import RefusalError
from tilefit.iree.runtime.hal import HalDevice, get_first_device
from tilefit.iree.runtime.vm import (
    FunctionInvoker,
    VmContext,
    VmInstance,
    VmModule,
    create_hal_module,
)
from tilefit.wording import quote, some_of

_DRIVERS = {"llvm-cpu": "local-task", "vmvx": "local-task", "vulkan-spirv": "vulkan"}


class Config:
    def __init__(self, driver_name: str | None = None, *, device: HalDevice | None = None) -> None:
        if device and driver_name:
            raise RefusalError("give either `device` or `driver_name`")
        self.device = device or get_first_device(driver_name.split(",") if driver_name else None)
        self.vm_instance = VmInstance()
        self.default_vm_modules = (create_hal_module(self.vm_instance, self.device),)


class BoundModule:
    def __init__(self, context: SystemContext, vm_module: VmModule) -> None:
        self.name, self.vm_module = vm_module.name, vm_module
        self._context, self._device = context.vm_context, context.config.device
        self._functions: dict[str, FunctionInvoker] = {}

    def __repr__(self) -> str:
        return f"<BoundModule {self.vm_module!r}>"

    def __getitem__(self, name: str) -> FunctionInvoker:
        if name not in self._functions:
            if not (function := self.vm_module.lookup_function(name)):
                known = some_of(map(quote, self.vm_module.function_names))
                raise KeyError(f"there is no function {quote(name)}, only {known}")
            self._functions[name] = FunctionInvoker(self._context, self._device, function)
        return self._functions[name]

    def __getattr__(self, name: str) -> FunctionInvoker:
        if "_functions" not in vars(self):  # while it is copied
            raise AttributeError(name)
        try:
            return self[name]
        except KeyError as error:
            raise AttributeError(*error.args) from None


class BoundModules(dict[str, BoundModule]):
    def __getattr__(self, name: str) -> BoundModule:
        if name not in self:
            raise AttributeError(f"there is no module {quote(name)}, only {some_of(self)}")
        return self[name]


class SystemContext:
    def __init__(
        self, vm_modules: Sequence[VmModule] | None = None, config: Config | None = None
    ) -> None:
        self.config, self.is_dynamic = config or Config(), vm_modules is None
        self.instance, self.modules = self.config.vm_instance, BoundModules()
        self.vm_context = VmContext(self.instance)
        self._register([*self.config.default_vm_modules, *(vm_modules or ())])

    def _register(self, vm_modules: Sequence[VmModule]) -> None:
        self.vm_context.register_modules(vm_modules)
        self.modules.update({module.name: BoundModule(self, module) for module in vm_modules})

    def add_vm_modules(self, vm_modules: Sequence[VmModule]) -> None:
        for module in vm_modules:
            if module.name in self.modules:
                raise RefusalError(f"the context has a module {quote(module.name)} already")
        self._register(vm_modules)

    def add_vm_module(self, vm_module: VmModule) -> None:
        self.add_vm_modules([vm_module])


def load_vm_modules(*vm_modules: VmModule, config: Config | None = None) -> list[BoundModule]:
    context = SystemContext(vm_modules, config)
    return [BoundModule(context, module) for module in vm_modules]


def load_vm_module(vm_module: VmModule, config: Config | None = None) -> BoundModule:
    return load_vm_modules(vm_module, config=config)[0]


def _config(driver: str | None, backend: str | None) -> Config:
    if (driver is None) == (backend is None):
        raise RefusalError("give either `driver` or `backend`")
    return Config(_DRIVERS.get(backend, backend) if backend else driver)


def load_vm_flatbuffer(
    vm_flatbuffer: bytes, *, driver: str | None = None, backend: str | None = None
) -> BoundModule:
    config = _config(driver, backend)
    return load_vm_module(VmModule.copy_buffer(config.vm_instance, vm_flatbuffer), config)


def load_vm_flatbuffer_file(
    path: str | os.PathLike[str],
    *,
    driver: str | None = None,
    backend: str | None = None,
    destroy_callback: Callable[[], Any] | None = None,
) -> BoundModule:
    config = _config(driver, backend)
    return load_vm_module(VmModule.mmap(config.vm_instance, path, destroy_callback), config)
