"""tilefit: a machine-learning compiler and runtime. What is exported here is all that is public."""

from tilefit.version import __version__  # first, since it notes the time

# isort: split
from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from tilefit.api import Function, Model, Module, TensorInfo, compile, load
    from tilefit.errors import Error
    from tilefit.generation.generator import Generator, Reply, load_generator
    from tilefit.runtime.gpu.array import DeviceArray

__all__ = [
    "DeviceArray",
    "Error",
    "Function",
    "Generator",
    "Model",
    "Module",
    "Reply",
    "TensorInfo",
    "__version__",
    "compile",
    "load",
    "load_generator",
]

# A name is imported at its first use, so that slow work can start before NumPy has loaded.
_EXPORTS = {
    "api": ("Function", "Model", "Module", "TensorInfo", "compile", "load"),
    "errors": ("Error",),
    "generation.generator": ("Generator", "Reply", "load_generator"),
    "runtime.gpu.array": ("DeviceArray",),
}

if not TYPE_CHECKING:  # or a checker would accept any name

    def __getattr__(name: str) -> object:
        for module, names in _EXPORTS.items():
            if name in names:
                globals()[name] = getattr(import_module(f"{__name__}.{module}"), name)
                return globals()[name]
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")

    def __dir__() -> list[str]:
        return sorted({*globals(), *__all__})
