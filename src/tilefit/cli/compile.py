"""Compile a model to a module file."""

from __future__ import annotations

from argparse import ArgumentParser, Namespace
from pathlib import Path

from tilefit.artifact.file import write_module
from tilefit.cli.compiling import add_compiler_flags, request_of
from tilefit.files.ledger import will_write
from tilefit.tools.progress import compile_with_progress


def configure(parser: ArgumentParser) -> None:
    parser.add_argument("model", type=Path, metavar="MODEL", help="an ONNX or MLIR file")
    parser.add_argument("-o", "--output", type=Path, required=True, metavar="OUT.tfit")
    add_compiler_flags(parser)
    about = "serve the rare extents that ONNX allows in a large model too; takes twice as long"
    parser.add_argument("--unusual-extents", action="store_true", help=about)


def execute(options: Namespace) -> int:
    from tilefit.compiler.unusual_extents import with_unusual_extents

    will_write(options.output)
    request = request_of(options)
    if options.unusual_extents:
        request = with_unusual_extents(request)
    write_module(compile_with_progress(request, options.dump_ir), options.output)
    return 0
