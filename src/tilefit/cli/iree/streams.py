"""Files for which `-` stands for standard input or output."""

from __future__ import annotations

import sys
from collections.abc import Iterable
from pathlib import Path

from tilefit.artifact.atomic import write_atomically
from tilefit.errors import Error, reason

STANDARD = "-"


def display_name(name: str) -> str:
    return "<stdin>" if name == STANDARD else name


def read_all(name: str) -> bytes:
    if name == STANDARD and (sys.stdin is None or sys.stdin.isatty()):
        raise Error("no input: name a file, or pipe one to standard input")
    try:
        content = sys.stdin.buffer.read() if name == STANDARD else Path(name).read_bytes()
    except OSError as error:
        raise Error(f"{display_name(name)}: {reason(error)}") from None
    if not content:
        raise Error(f"{display_name(name)}: the file is empty")
    return content


def check_distinct(source: str, output: str) -> None:
    paths = Path(source), Path(output)
    is_file = STANDARD not in (source, output) and all(path.is_file() for path in paths)
    if is_file and paths[0].samefile(paths[1]):
        raise Error(f"{output}: the output would overwrite the model")


def write_all(name: str, parts: Iterable[bytes | memoryview]) -> None:
    if name != STANDARD:
        write_atomically(Path(name), parts)
        return
    try:
        sys.stdout.buffer.writelines(parts)
        sys.stdout.buffer.flush()
    except BrokenPipeError:
        raise
    except OSError as error:
        raise Error(f"cannot write to standard output: {reason(error)}") from None
