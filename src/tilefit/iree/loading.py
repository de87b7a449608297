"""What the tools that run a module share: the module, its device, a function and its inputs."""

from __future__ import annotations

import re
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from tilefit.artifact.contents import Contents
from tilefit.artifact.file import decode_module
from tilefit.errors import Error
from tilefit.files.reading import read_file
from tilefit.ir.dtypes import F32, F64, Array
from tilefit.ir.program import Signature, default_function
from tilefit.iree import streams
from tilefit.iree.flags import Flag, Given, Ignored, Refused, choose, note_ignored
from tilefit.iree.values import IGNORED, read_values
from tilefit.runtime import devices
from tilefit.runtime.arguments import in_order
from tilefit.runtime.loading import open_module
from tilefit.runtime.parameters import Parameters
from tilefit.runtime.session import Session
from tilefit.system.limits import cpu_allowance
from tilefit.tools.calling import Call, choose_function
from tilefit.wording import quote

MODULE_FLAGS = (
    Flag("module= module_file=", "the module, or - for standard input"),
    Flag("parameters=", "FILE or SCOPE=FILE: named parameters, in .irpa, .gguf or .safetensors"),
    Flag("device= driver=", "local-task, local-sync for one thread, cuda, hip or vulkan"),
    Flag("device_allocator=", "caching or debug; tilefit always reuses its memory"),
    Flag("task_topology_group_count=", "how many threads to use"),
    Flag("task_topology_max_group_count=", "the most threads to use"),
    Flag("task_topology_cpu_ids=", "use as many threads as this lists CPUs"),
    Flag("list_devices", "print the devices, and run nothing"),
    Refused("list_drivers dump_devices dump_task_topologies", "see `tilefit targets`"),
    Refused("executable_plugin=", "tilefit generates every kernel itself"),
    Refused(
        "trace_execution instrument_file= print_device_statistics dispatch_statistics "
        "device_profiling_mode= device_profiling_file= device_profiling_output= "
        "device_replay_output= device_capture_tool=",
        "tilefit does not trace or profile a run",
    ),
    Ignored(
        "module_mode= parameter_mode= device_lead_allocator= print_statistics task_worker_*= "
        "task_abort_on_failure task_topology_mode= task_topology_nodes= task_topology_favor= "
        "task_topology_performance_level= task_topology_distribution= task_topology_snapshot= "
        "device_profiling_*= device_replay_*= device_capture_*= cuda_* hip_* rocm_* vulkan_*"
    ),
)
LOADING_FLAGS = (
    Flag("function= entry_function=", "the function; the default is the only one, or else main"),
    Flag(
        "input= function_input=",
        "for each argument: 2x3xf32=7, '3xi32=1 2 3', 2x3xf32=@x.bin, @x.npy, or a number",
    ),
    *MODULE_FLAGS,
)

DRIVERS = ("cuda", "hip", "local-sync", "local-task", "vulkan")
SERIAL_DRIVERS = ("local-sync", "dylib-sync", "vmvx-sync")
_DEVICES = dict.fromkeys(("local-task", "dylib", "vmvx", *SERIAL_DRIVERS), "cpu")
_DEVICES |= {"cuda": "cuda", "hip": "rocm", "rocm": "rocm", "amdgpu": "rocm", "vulkan": "vulkan"}


def list_devices(given: Given) -> bool:
    """Returns whether that is all the user asked for."""
    if not given.every("list_devices"):
        return False
    for driver in DRIVERS:
        if given.text("list_devices", driver) != driver:
            continue
        if _DEVICES[driver] == "cpu":
            print(f"{driver}://")
            continue
        with suppress(Error):  # a driver that is missing has no devices
            for number in range(len(devices.list_devices(_DEVICES[driver]))):
                print(f"{driver}://{number}")
    return True


def _only(given: Given, name: str) -> str:
    values = set(given.every(name))
    if len(values) > 1:
        raise Error(f"--{name} has {len(values)} different values, and tilefit takes one")
    return given.text(name)


def device_of(uri: str, subject: str = "the device") -> tuple[str, str]:
    """IREE's driver, and our name for the device."""
    driver, _, path = uri.partition("?")[0].partition("://")
    device = _DEVICES[choose(subject, driver, _DEVICES)]
    if not re.fullmatch(r"[0-9]{0,9}", path):
        raise Error(f"{subject} {quote(uri)}: name the device by its number, as in {driver}://0")
    return driver, f"{device}:{path}" if path else device


def _threads(given: Given) -> int:
    listed_cpus = re.findall(r"[^,]+", ",".join(given.every("task_topology_cpu_ids")))
    exact = given.count("task_topology_group_count", 0) or len(listed_cpus)
    allowance = cpu_allowance()
    return exact or min(allowance, given.count("task_topology_max_group_count", allowance, least=1))


def _read(name: str) -> Contents:
    return decode_module(read_file(Path(name), "the module"), streams.display_name(name))


class Loaded:
    """The module that the flags name, on their device."""

    def __init__(self, given: Given, *, keep_on_device: bool = False) -> None:
        name, uri = _only(given, "module"), _only(given, "device")
        if not name:
            raise Error("name the module with --module=FILE, or --module=- for standard input")
        for allocator in given.every("device_allocator"):
            choose("--device_allocator", re.split("[:=]", allocator)[0], ("caching", "debug"))
        driver, device = device_of(uri, "--device") if uri else (None, None)
        threads = 1 if driver in SERIAL_DRIVERS else _threads(given)
        contents = _read(name)
        self.signatures = contents.header.signatures
        parameters = Parameters.of_flags(given.every("parameters"))
        self._module = open_module(contents, device, threads, keep_on_device, parameters)
        self._session, self._keeps_on_device = Session(self._module), keep_on_device
        note_ignored(given.ignored, "tune IREE's runtime")

    def call(self, function: int, inputs: Sequence[Array]) -> Call:
        """As in IREE, all functions of the module have one state."""
        on_device = self._keeps_on_device
        return Call(self._module, function, inputs, self._session, inputs_on_device=on_device)

    def reset(self) -> None:
        self._session.reset()

    def call_of(self, given: Given) -> tuple[str, Call]:
        """What `--function` and `--input` ask for, with the name to print for it."""
        name = given.text("function") or None
        function = choose_function(self.signatures, name)
        inputs = _read_inputs(given.every("input"), self.signatures[function])
        return name or default_function(self.signatures), self.call(function, inputs)


def _read_inputs(texts: Sequence[str], signature: Signature) -> list[Array]:
    signature = signature.taking(len(texts))
    values = in_order(signature, read_values(texts, signature.inputs), {})
    for port, value in zip(signature.inputs, values, strict=True):
        if value is None:
            raise Error(f"input {quote(port.name)} cannot be {IGNORED}")
        if port.dtype is F32 and value.dtype == F64.numpy:
            hint = "iree-compile turns f64 into f32, unless --iree-input-demote-f64-to-f32=false"
            raise Error(f"input {quote(port.name)} must be {port.type_text}, not f64\n  {hint}")
    return list(values)
