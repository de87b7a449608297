"""tilefit: a machine-learning compiler and runtime. What is exported here is all that is public."""

from tilefit.api import Function, Model, Module, compile, load
from tilefit.errors import Error
from tilefit.runtime.gpu.array import DeviceArray
from tilefit.version import __version__

__all__ = ["DeviceArray", "Error", "Function", "Model", "Module", "__version__", "compile", "load"]
