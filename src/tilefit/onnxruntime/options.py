"""The options of sessions and runs. Each is honoured, or changes no result, or is refused."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from enum import IntEnum
from typing import NoReturn

from msgspec import Struct

from tilefit.onnxruntime import exceptions
from tilefit.wording import quote

# The starts of the keys that steer only ONNX Runtime's own threads, memory and optimiser.
_HARMLESS_ENTRIES = (
    "disable_synchronize_execution_providers",
    "gpu_graph_id",
    "memory.enable_memory_arena_shrinkage",
    "mlas.",
    "optimization.",
    "session.allow_released_opsets_only",
    "session.disable_",
    "session.dynamic_block_base",
    "session.enable_quant_qdq_cleanup",
    "session.force_spinning_stop",
    "session.inter_op.",
    "session.intra_op.",
    "session.load_model_format",
    "session.qdqisint8allowed",
    "session.set_denormal_as_zero",
    "session.strict_shape_type_inference",
    "session.use_device_allocator_for_initializers",
    "session.use_env_allocators",
    "session.x64quantprecision",
)


class GraphOptimizationLevel(IntEnum):
    ORT_DISABLE_ALL = 0
    ORT_ENABLE_BASIC = 1
    ORT_ENABLE_EXTENDED = 2
    ORT_ENABLE_LAYOUT = 3
    ORT_ENABLE_ALL = 99


class ExecutionMode(IntEnum):
    ORT_SEQUENTIAL = 0
    ORT_PARALLEL = 1


class ExecutionOrder(IntEnum):
    DEFAULT = 0
    PRIORITY_BASED = 1
    MEMORY_EFFICIENT = 2


def refuse(option: str, advice: str = "") -> NoReturn:
    raise exceptions.NotImplemented(f"tilefit does not support {option}{advice and '; '}{advice}")


def refuse_others(keys: Iterable[str], harmless: tuple[str, ...], kind: str) -> None:
    for key in keys:
        if not key.startswith(harmless):
            refuse(f"the {kind} {quote(key)}")


def _refused(method: str) -> Callable[..., NoReturn]:
    return lambda *_, **__: refuse(method)


class _Options(Struct, eq=False):
    """A misspelt attribute is an error, since a `Struct` has slots."""

    logid: str = ""
    log_severity_level: int = -1
    log_verbosity_level: int = 0
    _entries: dict[str, str] = {}

    def _add_entry(self, key: str, value: str) -> None:
        refuse_others([key], _HARMLESS_ENTRIES, "config entry")
        self._entries[key] = value

    def _get_entry(self, key: str) -> str:
        if key not in self._entries:
            raise RuntimeError(f"there is no config entry {quote(key)}")
        return self._entries[key]


class RunOptions(_Options, eq=False):
    terminate: bool = False
    only_execute_path_to_fetches: bool = False

    add_run_config_entry = _Options._add_entry
    get_run_config_entry = _Options._get_entry
    add_active_adapter = _refused("add_active_adapter")


class SessionOptions(_Options, eq=False):
    intra_op_num_threads: int = 0
    inter_op_num_threads: int = 0
    graph_optimization_level: GraphOptimizationLevel = GraphOptimizationLevel.ORT_ENABLE_ALL
    execution_mode: ExecutionMode = ExecutionMode.ORT_SEQUENTIAL
    execution_order: ExecutionOrder = ExecutionOrder.DEFAULT
    enable_cpu_mem_arena: bool = True
    enable_mem_pattern: bool = True
    enable_mem_reuse: bool = True
    use_deterministic_compute: bool = False
    use_per_session_threads: bool = True
    enable_profiling: bool = False
    profile_file_prefix: str = "onnxruntime_profile_"
    optimized_model_filepath: str = ""
    _extents: dict[str, int] = {}

    add_session_config_entry = _Options._add_entry
    get_session_config_entry = _Options._get_entry
    add_external_initializers = _refused("add_external_initializers")
    add_free_dimension_override_by_denotation = _refused("overriding an extent by denotation")
    add_initializer = _refused("add_initializer")
    add_provider = _refused("add_provider")
    register_custom_ops_library = _refused("register_custom_ops_library")

    def add_free_dimension_override_by_name(self, name: str, value: int) -> None:
        if int(value) != value or value < 0:
            raise exceptions.InvalidArgument(f"the extent {quote(name)} cannot be {quote(value)}")
        self._extents[name] = int(value)

    def has_providers(self) -> bool:
        return False

    def _check(self) -> None:
        if self.enable_profiling:
            refuse("enable_profiling", "use `tilefit benchmark --profile`")
        if self.optimized_model_filepath:
            refuse("optimized_model_filepath", "it keeps compiled modules in its own cache")
