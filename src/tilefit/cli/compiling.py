"""The flags that steer the compiler, for each command that takes a source model."""

from __future__ import annotations

import re
import sys
from argparse import ArgumentParser, Namespace
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

from tilefit.artifact.contents import Contents
from tilefit.artifact.file import is_module, read_module
from tilefit.cli.faults import Repetition, reproducing
from tilefit.compiler.observer import Observer, will_dump
from tilefit.compiler.request import Request
from tilefit.errors import Error
from tilefit.frontends.options import ImportOptions
from tilefit.wording import quote


def add_compiler_flags(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add(
        "--target", help="one of `tilefit targets`, or cpu (the default), vulkan, cuda or rocm here"
    )
    add(
        "--limit",
        action="append",
        metavar="NAME=N",
        help="change a budget of the target: shared, stack or binding, in bytes; "
        "threads, subgroup, registers or waves",
    )
    add("--shape", action="append", metavar="NAME=1x3x224x224", help="fix the shape of an input")
    about = "keep an input from call to call, and replace it by this result; * matches any text"
    add("--state", action="append", metavar="INPUT=RESULT", help=about)
    add("--precise", action="store_true", help="compute convolutions directly, with less rounding")
    add("--tuning", type=Path, metavar="FILE", help="use the plans that `tilefit tune` measured")
    add("--dump-ir", type=Path, metavar="DIR", help="write the IR after each pass there")


def _settings(flag: str, items: list[str] | None, form: str, example: str) -> dict[str, str]:
    settings = {}
    for item in items or ():
        name, _, value = item.rpartition("=")
        if not name or not re.fullmatch(form, value, re.ASCII):
            raise Error(f"{flag} {quote(item)} is not of the form {example}")
        settings[name] = value
    return settings


@contextmanager
def progress_bar() -> Iterator[Callable[[str, float], None]]:
    if not sys.stderr.isatty():
        yield lambda step, fraction: None
        return
    from rich.console import Console
    from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn

    columns = TextColumn("{task.description:22}"), BarColumn(), TaskProgressColumn()
    with Progress(*columns, console=Console(stderr=True), transient=True) as bar:
        task = bar.add_task("", total=1)
        yield lambda step, fraction: bar.update(task, description=step, completed=fraction)


def compile_with_progress(
    request: Request, dump_folder: Path | None = None, repetition: Repetition | None = None
) -> Contents:
    from tilefit.compiler.driver import compile_request

    with reproducing(request, repetition), progress_bar() as progress:
        return compile_request(request, Observer(progress, dump_folder))


def limits_of(options: Namespace) -> dict[str, int]:
    limits = _settings("--limit", options.limit, r"\d{1,18}", "stack=4096")
    return {name: int(value) for name, value in limits.items()}


def request_of(options: Namespace) -> Request:
    """Call this once, when the command has announced its other outputs."""
    will_dump(options.dump_ir)
    shapes = _settings("--shape", options.shape, r"(\d{1,18}(x\d{1,18})*)?", "NAME=1x3x224x224")
    extents = {name: [int(n) for n in value.split("x") if n] for name, value in shapes.items()}
    return Request(
        options.model,
        options.target or "cpu",
        limits_of(options),
        ImportOptions(extents, state=_settings("--state", options.state, ".+", "past=present")),
        options.precise,
        options.tuning,
    )


def compile_model(options: Namespace) -> Contents:
    return compile_with_progress(request_of(options), options.dump_ir)


def names_a_module(path: Path) -> bool:
    return is_module(path) or path.suffix.lower() == ".tfit"


def module_of(options: Namespace) -> Contents:
    """For the commands that take either a module or a source model."""
    path = options.model
    if not names_a_module(path):
        return compile_model(options)
    contents = read_module(path)
    own = contents.header.target
    target = options.target not in (None, own, own.partition(":")[0])
    others = options.limit, options.shape, options.precise, options.tuning, options.dump_ir
    if target or options.state or any(others):
        flags = "--target, --limit, --shape, --state, --precise, --tuning and --dump-ir"
        raise Error(f"{path}: the module is compiled for {own}; {flags} need the source model")
    return contents
