"""IREE's `iree.compiler` package. Its options become the flags of `tilefit iree compile`."""

from __future__ import annotations

import os
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from enum import StrEnum
from pathlib import Path
from typing import Any

from tilefit.artifact.file import encode_module
from tilefit.errors import Error, InternalError, check_argument
from tilefit.files.ledger import new_ledger
from tilefit.iree import streams
from tilefit.iree.compile import SYNTAX, compiled
from tilefit.iree.flags import parse

__all__ = [
    "DEFAULT_TESTING_BACKENDS",
    "CompilerOptions",
    "CompilerToolError",
    "InputType",
    "OutputFormat",
    "compile_file",
    "compile_str",
    "query_available_targets",
    "tools",
]

DEFAULT_TESTING_BACKENDS = ["llvm-cpu"]
tools = sys.modules[__name__]  # IREE has the same names there


class CompilerToolError(Error):
    """The model or an option is refused."""


class InputType(StrEnum):
    NONE = "none"
    AUTO = "auto"
    STABLEHLO = "stablehlo"
    STABLEHLO_XLA = "stablehlo_xla"
    TOSA = "tosa"
    TM_TENSOR = "tm_tensor"
    TORCH = "torch"
    ONNX = "onnx"


class OutputFormat(StrEnum):
    FLATBUFFER_BINARY = "flatbuffer-binary"
    FLATBUFFER_TEXT = "flatbuffer-text"
    MLIR_TEXT = "mlir-text"


@dataclass
class CompilerOptions:
    output_file: str | os.PathLike[str] | None = None
    target_backends: Sequence[str] | None = ()
    input_type: str = InputType.AUTO
    output_format: str = OutputFormat.FLATBUFFER_BINARY
    extra_args: Sequence[str] = ()
    crash_reproducer_path: str | None = None
    enable_tflite_bindings: bool = False
    enable_benchmark: bool = False
    # These change nothing that a module computes.
    optimize: bool = True
    output_mlir_debuginfo: bool = True
    output_generic_mlir: bool = False
    extended_diagnostics: bool = False
    strip_debug_ops: bool = False
    strip_source_map: bool = False


def _flags(options: CompilerOptions) -> list[str]:
    backends = options.target_backends or ()
    for name, words in (("target_backends", backends), ("extra_args", options.extra_args)):
        check_argument(name, words, list | tuple, "a list of strings")
    valued = {
        "o": options.output_file,
        "iree-hal-target-backends": ",".join(backends),
        "iree-input-type": options.input_type,
        "iree-vm-bytecode-module-output-format": options.output_format.lower().replace("_", "-"),
        "mlir-pass-pipeline-crash-reproducer": options.crash_reproducer_path,
        "iree-tflite-bindings-support": options.enable_tflite_bindings,
        "iree-flow-export-benchmark-funcs": options.enable_benchmark,
    }
    own = (f"--{name}={value}" for name, value in valued.items() if value)
    return [*own, *map(str, options.extra_args)]


def _compile(source: Path | bytes, name: str, options: dict[str, Any]) -> bytes | None:
    try:
        given = parse(SYNTAX, _flags(CompilerOptions(**options)))
        if given.operand is not None:
            raise Error("`extra_args` has a word that is no flag; write flags as --flag=value")
        with new_ledger():
            if (output := given.text("o", streams.STANDARD)) == streams.STANDARD:
                return b"".join(encode_module(compiled(given, source, name)))
            streams.will_write_to(output)
            streams.write_all(output, encode_module(compiled(given, source, name)))
            return None
    except InternalError:
        raise
    except Error as error:
        raise CompilerToolError(str(error)) from None


def compile_file(input_file: str | os.PathLike[str], **options: Any) -> bytes | None:
    """Gives the module, unless it goes to `output_file`. The options are `CompilerOptions`."""
    check_argument("input_file", input_file, str | os.PathLike, "a path")
    return _compile(Path(input_file), os.fspath(input_file), options)


def compile_str(input_str: str | bytes, **options: Any) -> bytes | None:
    """As `compile_file`, for the model itself."""
    check_argument("input_str", input_str, str | bytes, "text or bytes")
    source = input_str.encode(errors="replace") if isinstance(input_str, str) else input_str
    return _compile(source, "<text>", options)


def query_available_targets() -> list[str]:
    return ["cuda", "llvm-cpu", "rocm", "vmvx", "vulkan-spirv"]
