"""ONNX Runtime's Python API, on tilefit. It never imports the real one."""

from __future__ import annotations

import sys
from pathlib import Path

from tilefit import version
from tilefit.errors import Error
from tilefit.onnxruntime.binding import IOBinding
from tilefit.onnxruntime.options import (
    ExecutionMode,
    ExecutionOrder,
    GraphOptimizationLevel,
    RunOptions,
    SessionOptions,
)
from tilefit.onnxruntime.providers import get_all_providers, get_available_providers, get_device
from tilefit.onnxruntime.session import InferenceSession, ModelMetadata, NodeArg
from tilefit.onnxruntime.values import OrtValue

__all__ = [
    "ExecutionMode",
    "ExecutionOrder",
    "GraphOptimizationLevel",
    "IOBinding",
    "InferenceSession",
    "ModelMetadata",
    "NodeArg",
    "OrtValue",
    "RunOptions",
    "SessionOptions",
    "disable_telemetry_events",
    "enable_telemetry_events",
    "get_all_providers",
    "get_available_providers",
    "get_build_info",
    "get_device",
    "get_version_string",
    "install",
    "preload_dlls",
    "set_default_logger_severity",
    "set_default_logger_verbosity",
]

__version__ = "1.32.0"  # the release whose API this follows. Packages compare it with theirs


def install() -> None:
    """Make `import onnxruntime` give this module, here and in `multiprocessing`'s children."""
    if sys.modules.setdefault("onnxruntime", sys.modules[__name__]) is not sys.modules[__name__]:
        raise Error("onnxruntime is imported already; call install() before anything imports it")
    # Children inherit `sys.path`, and packages look there for the distribution's version.
    if (folder := str(Path(__file__).with_name("path"))) not in sys.path:
        sys.path.insert(0, folder)


def get_version_string() -> str:
    return __version__


def get_build_info() -> str:
    return f"tilefit {version.__version__}, with the API of ONNX Runtime {__version__}"


def _harmless(*_: object, **__: object) -> None:
    """tilefit has no log, no telemetry and no libraries to load."""


set_default_logger_severity = set_default_logger_verbosity = preload_dlls = _harmless
enable_telemetry_events = disable_telemetry_events = _harmless
