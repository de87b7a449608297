"""IREE's `iree.runtime` package, down to modules, contexts and arrays. It has no HAL buffers."""

from __future__ import annotations

from tilefit.iree.runtime.arrays import DeviceArray, asdevicearray
from tilefit.iree.runtime.hal import (
    HalDevice,
    HalDriver,
    get_device,
    get_driver,
    get_first_device,
    query_available_drivers,
)
from tilefit.iree.runtime.parameters import (
    ParameterIndex,
    ParameterIndexEntry,
    ParameterProvider,
    SplatValue,
    parameter_index_add_numpy_ndarray,
    parameter_index_entry_as_numpy_flat_ndarray,
    parameter_index_entry_as_numpy_ndarray,
    save_archive_file,
)
from tilefit.iree.runtime.system import (
    Config,
    SystemContext,
    load_vm_flatbuffer,
    load_vm_flatbuffer_file,
    load_vm_module,
    load_vm_modules,
)
from tilefit.iree.runtime.vm import (
    FunctionInvoker,
    VmContext,
    VmFunction,
    VmInstance,
    VmModule,
    create_hal_module,
    create_io_parameters_module,
)

__all__ = [
    "Config", "DeviceArray", "FunctionInvoker", "HalDevice", "HalDriver", "ParameterIndex",
    "ParameterIndexEntry", "ParameterProvider", "SplatValue", "SystemContext", "VmContext",
    "VmFunction", "VmInstance", "VmModule", "asdevicearray", "create_hal_module",
    "create_io_parameters_module", "get_device", "get_driver", "get_first_device",
    "load_vm_flatbuffer", "load_vm_flatbuffer_file", "load_vm_module", "load_vm_modules",
    "parameter_index_add_numpy_ndarray", "parameter_index_entry_as_numpy_flat_ndarray",
    "parameter_index_entry_as_numpy_ndarray", "query_available_drivers", "save_archive_file",
]  # fmt: skip
