"""Compile a model to a module file."""

from __future__ import annotations

from argparse import ArgumentParser, Namespace
from pathlib import Path

from tilefit.artifact.file import write_module
from tilefit.cli.compiling import add_compiler_flags, compile_model
from tilefit.files.ledger import will_write


def configure(parser: ArgumentParser) -> None:
    parser.add_argument("model", type=Path, metavar="MODEL", help="an ONNX or MLIR file")
    parser.add_argument("-o", "--output", type=Path, required=True, metavar="OUT.tfit")
    add_compiler_flags(parser)


def execute(options: Namespace) -> int:
    will_write(options.output)
    write_module(compile_model(options), options.output)
    return 0
