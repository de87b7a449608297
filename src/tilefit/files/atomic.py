"""Writing a file so that readers see the old one or the new one, and never a part."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Callable, Iterable
from pathlib import Path

from tilefit.errors import Error
from tilefit.files.ledger import enter_write
from tilefit.wording import reason


def is_special(path: Path) -> bool:
    """A device or a pipe must not be replaced."""
    return os.path.exists(path) and not os.path.isfile(path)


def write_atomically(
    path: Path,
    parts: Iterable[bytes | memoryview],
    *,
    again: bool = False,
    start: Callable[[], bytes] = bytes,
) -> None:
    """A command writes a file once, unless it says `again`: this is a later state of one result.

    Once the parts are written, `start` gives the first bytes anew. A special file cannot take that.
    """
    enter_write(path, again=again)
    try:
        if is_special(path):
            with path.open("wb") as file:
                file.writelines(parts)
        else:
            _replace(path.resolve(), parts, start)
    except OSError as error:
        raise Error(f"{path}: cannot write the file: {reason(error)}") from None


def make_folder(path: Path) -> None:
    try:
        path.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise Error(f"{path}: cannot make the folder: {reason(error)}") from None


def _nameless_file(folder: Path) -> int | None:
    """It vanishes with its process, so that even a kill leaves nothing behind."""
    with contextlib.suppress(OSError, AttributeError):
        if os.path.isdir("/proc/self/fd"):
            return os.open(folder, os.O_TMPFILE | os.O_WRONLY, 0o666)
    return None


def _replace(path: Path, parts: Iterable[bytes | memoryview], start: Callable[[], bytes]) -> None:
    unfinished = path.with_name(f".{os.urandom(6).hex()}.partial")
    nameless = _nameless_file(path.parent)
    try:
        with unfinished.open("xb") if nameless is None else open(nameless, "wb") as file:
            with contextlib.suppress(OSError, AttributeError):  # a private file stays private
                os.fchmod(file.fileno(), path.stat().st_mode & 0o777)
            file.writelines(parts)
            file.seek(0)
            file.write(start())
            file.flush()
            os.fsync(file.fileno())
            if nameless is not None:  # without a `dir_fd`, Python would not follow the link
                os.link(f"/proc/self/fd/{nameless}", unfinished, src_dir_fd=nameless)
        unfinished.replace(path)
    finally:
        unfinished.unlink(missing_ok=True)
