"""tilefit: a machine-learning compiler and runtime. What is exported here is all that is public."""

from tilefit.version import __version__  # first, since it notes the time

# isort: split
from tilefit.api import Function, Model, Module, compile, load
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
    "__version__",
    "compile",
    "load",
    "load_generator",
]
