"""Files for which `-` stands for standard input or output."""

from __future__ import annotations

import sys
from collections.abc import Iterable
from pathlib import Path

from tilefit.errors import Error
from tilefit.files.atomic import write_atomically
from tilefit.files.foreign import stand_in
from tilefit.files.ledger import will_write
from tilefit.files.pipes import STANDARD as STANDARD
from tilefit.files.pipes import display_name as display_name
from tilefit.files.pipes import file_behind
from tilefit.files.reading import read_file
from tilefit.wording import reason


def read_all(name: str) -> bytes:
    content = read_file(Path(name), "the model")
    if problem := stand_in(content) if content else "is empty":
        raise Error(f"{display_name(name)}: the file {problem}")
    return bytes(content)


def will_write_to(name: str) -> None:
    will_write(file_behind(sys.stdout) if name == STANDARD else Path(name))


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
