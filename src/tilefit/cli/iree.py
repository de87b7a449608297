"""Stand in for IREE's tools, with their flags and their output."""

from __future__ import annotations

from argparse import REMAINDER, ArgumentParser, Namespace
from importlib import import_module

from tilefit.iree import TOOLS
from tilefit.version import __version__

_FAILURE = 1  # IREE's status, whatever went wrong


def configure(parser: ArgumentParser) -> None:
    parser.add_argument(
        "tool", choices=(*TOOLS, "shims"), help="shims puts the others on PATH under IREE's names"
    )
    flags = parser.add_argument(
        "flags", nargs=REMAINDER, help="see `tilefit iree TOOL --help`", metavar="..."
    )
    flags.required = False
    parser.set_defaults(bad_input_status=_FAILURE)


def execute(options: Namespace) -> int:
    from tilefit.iree.flags import parse

    tool = import_module(f"tilefit.iree.{options.tool.replace('-', '_')}")
    given = parse(tool.SYNTAX, options.flags)
    if given.switch("help"):
        print(tool.SYNTAX.help(tool.__doc__))
        return 0
    if given.switch("version"):
        print(f"tilefit {__version__}")
        return 0
    status: int = tool.execute(given)
    return status
