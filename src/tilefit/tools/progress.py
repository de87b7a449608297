"""Progress on a terminal, for the commands that take a while."""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

from tilefit.artifact.contents import Contents
from tilefit.compiler.observer import Observer
from tilefit.compiler.request import Request
from tilefit.tools.faults import Repetition, reproducing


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
