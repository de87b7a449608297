"""Modules, the contexts that hold their state, and calls."""

from __future__ import annotations

import os
import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from tilefit import api
from tilefit.artifact.contents import Contents
from tilefit.artifact.file import decode_copy, read_module
from tilefit.artifact.notes import read_description
from tilefit.ir.control import UNUSUAL
from tilefit.ir.dtypes import BOOL
from tilefit.ir.program import Port
from tilefit.iree.runtime.arrays import DeviceArray
from tilefit.iree.runtime.errors import RefusalError, refusing
from tilefit.iree.runtime.hal import HalDevice
from tilefit.iree.runtime.parameters import ParameterProvider
from tilefit.runtime.initializers import DEFAULTS, OVERRIDING
from tilefit.runtime.loading import open_module
from tilefit.runtime.parameters import Parameters
from tilefit.runtime.session import Session, as_complex
from tilefit.wording import quote


class VmInstance:
    """Modules share nothing that it would have to hold."""


@dataclass(frozen=True)
class VmFunction:
    name: str
    ordinal: int
    _module: VmModule

    @property
    def module_name(self) -> str:
        return self._module.name


@dataclass(frozen=True, eq=False, repr=False)
class VmModule:
    """A compiled module, or one that gives those of its context their device or parameters."""

    name: str
    _contents: Contents | None = None
    _device: HalDevice | None = None
    _providers: Sequence[ParameterProvider] = ()

    def __repr__(self) -> str:
        return f"<VmModule {self.name} : [{', '.join(self.function_names)}]>"

    @staticmethod
    def _of(contents: Contents, destroy_callback: Callable[[], Any] | None = None) -> VmModule:
        module = VmModule(read_description(contents).module_name or "module", contents)
        if destroy_callback:
            weakref.finalize(module, destroy_callback)
        return module

    @staticmethod
    def from_buffer(instance: VmInstance, buffer: Any, warn_if_copy: bool = True) -> VmModule:
        return VmModule.wrap_buffer(instance, buffer)

    copy_buffer = from_flatbuffer = from_buffer

    @staticmethod
    @refusing()
    def wrap_buffer(
        instance: VmInstance,
        buffer: Any,
        destroy_callback: Callable[[], Any] | None = None,
        close_buffer: bool = False,
    ) -> VmModule:
        """It copies too, since weights must start at a page."""
        if not memoryview(buffer).nbytes:
            raise RefusalError("the module's buffer is empty")
        contents = decode_copy(bytes(buffer), "the buffer")
        if close_buffer:
            buffer.close()
        return VmModule._of(contents, destroy_callback)

    @staticmethod
    @refusing()
    def mmap(
        instance: VmInstance,
        filepath: str | os.PathLike[str],
        destroy_callback: Callable[[], Any] | None = None,
    ) -> VmModule:
        return VmModule._of(read_module(Path(filepath)), destroy_callback)

    def _functions(self) -> dict[str, int]:
        signatures = enumerate(self._contents.header.signatures if self._contents else ())
        internal = (OVERRIDING, DEFAULTS, UNUSUAL)
        return {name: n for n, each in signatures for name in each.names if name not in internal}

    @property
    def function_names(self) -> list[str]:
        return list(self._functions())

    def lookup_function(self, name: str) -> VmFunction | None:
        number = self._functions().get(name)
        return None if number is None else VmFunction(name, number, self)


def create_hal_module(
    instance: VmInstance,
    device: HalDevice | None = None,
    devices: Sequence[HalDevice] | None = None,
) -> VmModule:
    """Of several devices, the first does all the work."""
    if (device is None) == (not devices):
        raise RefusalError("give either `device` or `devices`")
    return VmModule("hal", _device=devices[0] if devices else device)


def create_io_parameters_module(instance: VmInstance, *providers: ParameterProvider) -> VmModule:
    return VmModule("io_parameters", _providers=providers)


class VmContext:
    def __init__(self, instance: VmInstance, modules: Sequence[VmModule] | None = None) -> None:
        self._device: HalDevice | None = None
        self._providers: list[ParameterProvider] = []
        self._sessions: dict[VmModule, Session] = {}
        # The array whose contents each overwritten argument's state holds.
        self._owners = weakref.WeakValueDictionary[tuple[Session, str], DeviceArray]()
        self.register_modules(modules or ())

    @refusing()
    def register_modules(self, modules: Sequence[VmModule]) -> None:
        for module in modules:
            self._device = module._device or self._device
            self._providers += module._providers
        parameters = Parameters()
        for provider in self._providers:
            parameters.add_arrays(provider.scope, provider.index._stored, "the ParameterIndex")
        name, threads = (self._device.name, self._device.threads) if self._device else (None, None)
        for module in modules:
            if module._contents:
                loaded = open_module(module._contents, name, threads, True, parameters)
                self._sessions[module] = Session(loaded)


def _argument(port: Port, value: Any) -> Any:
    """MLIR's integers have no sign, and IREE takes bytes for truth values."""
    value = value._current() if isinstance(value, DeviceArray) else value
    if isinstance(value, int) and port.dtype is BOOL:
        return bool(value)
    if isinstance(value, np.ndarray) and value.dtype != (wanted := port.dtype.numpy):
        are_integers = value.dtype.kind in "biu" and wanted.kind in "biu"
        return value.astype(wanted) if are_integers and value.itemsize == wanted.itemsize else value
    return value


def _result(port: Port, value: Any) -> Any:
    if port.is_scalar:
        number = np.asarray(value).item()
        return int(number) if port.dtype is BOOL else number
    is_pairs = port.is_complex and not isinstance(value, np.ndarray)
    return DeviceArray(as_complex(np.asarray(value)) if is_pairs else value)


class FunctionInvoker:
    def __init__(self, vm_context: VmContext, device: HalDevice, vm_function: VmFunction) -> None:
        if vm_function._module not in vm_context._sessions:
            raise RefusalError(
                f"the module {quote(vm_function.module_name)} is not in this context"
            )
        self.vm_function, self._owners = vm_function, vm_context._owners
        self._session = vm_context._sessions[vm_function._module]
        self._function = api.Function(self._session, vm_function.ordinal)
        signature = self._session.module.header.signatures[vm_function.ordinal]
        self._outputs, self._inputs = signature.outputs, signature.inputs
        self._ports = signature.taking(len(signature.inputs) + 1).inputs  # with what it overwrites

    @refusing()
    def __call__(self, *args: Any) -> Any:
        if len(args) != len(self._ports):
            counts = f"{len(self._ports)} arguments, not {len(args)}"
            raise RefusalError(f"{quote(self.vm_function.name)} takes {counts}")
        if len(self._ports) == len(self._inputs):
            results = self._function(*map(_argument, self._ports, args))
        else:
            results = self._overwriting(args)
        if len(self._outputs) == 1:
            return _result(self._outputs[0], results)
        return tuple(map(_result, self._outputs, results)) or None

    def _overwriting(self, args: Sequence[Any]) -> Any:
        """An argument whose contents the session holds already is left out."""
        named, written = {}, dict[tuple[Session, str], Any]()
        for port, value in zip(self._ports, args, strict=True):
            state = self._session, port.name
            if port in self._inputs:
                named[port.name] = _argument(port, value)
            elif not (isinstance(value, DeviceArray) and value._state == state):
                named[port.name], written[state] = _argument(port, value), value
        for state in written:
            owner = self._owners.pop(state, None)
            if owner is not None and owner._state == state:
                owner._take_back()
        results = self._function(**named)
        for state, value in written.items():
            if isinstance(value, DeviceArray):
                value._value, value._state, self._owners[state] = None, state, value
        return results
