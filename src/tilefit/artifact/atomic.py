"""Writing a file so that readers see the old one or the new one, and never a part."""

from __future__ import annotations

import os
from collections.abc import Iterable
from pathlib import Path

from tilefit.errors import Error, reason


def write_atomically(path: Path, parts: Iterable[bytes | memoryview]) -> None:
    try:
        if path.exists() and not path.is_file():  # a device or a pipe must not be replaced
            with path.open("wb") as file:
                file.writelines(parts)
        else:
            _replace(path.resolve(), parts)
    except OSError as error:
        raise Error(f"{path}: cannot write the file: {reason(error)}") from None


def make_folder(path: Path) -> None:
    try:
        path.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise Error(f"{path}: cannot make the folder: {reason(error)}") from None


def _replace(path: Path, parts: Iterable[bytes | memoryview]) -> None:
    unfinished = path.with_name(f".{path.name[:64]}.{os.urandom(6).hex()}.partial")
    try:
        with unfinished.open("xb") as file:
            file.writelines(parts)
            file.flush()
            os.fsync(file.fileno())
        unfinished.replace(path)
    finally:
        unfinished.unlink(missing_ok=True)


def check_distinct(source: Path, *outputs: Path | None) -> None:
    for output in outputs:
        if output and os.path.exists(source) and os.path.exists(output) and output.samefile(source):
            raise Error(f"{output}: the output would overwrite the model")
