"""Runs a Python program with tilefit as its ONNX Runtime."""

import argparse
import os
import runpy
import sys
from importlib.util import find_spec

from tilefit.onnxruntime import install


def main() -> None:
    parser = argparse.ArgumentParser("python -m tilefit.onnxruntime", description=__doc__)
    parser.add_argument("-m", action="store_true", help="PROGRAM is a module, and not a script")
    parser.add_argument("words", nargs=argparse.REMAINDER, metavar="PROGRAM ARGUMENT")
    options = parser.parse_args()
    if not options.words:
        parser.error("name a script, or a module after -m")
    sys.argv = options.words
    program = sys.argv[0]
    if not options.m and not sys.flags.safe_path:  # as Python does for a script
        sys.path[0] = os.path.dirname(os.path.realpath(program))
    install()
    if options.m and not program.startswith(".") and find_spec(program.partition(".")[0]):
        runpy.run_module(program, run_name="__main__", alter_sys=True)
    elif not options.m and os.path.exists(program):
        runpy.run_path(program, run_name="__main__")
    else:
        parser.error(f"there is no {'module' if options.m else 'file'} {program!r}")


if __name__ == "__main__":
    main()
