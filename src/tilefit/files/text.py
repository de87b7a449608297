"""Users' text files. A byte-order mark tells the encoding, and without one it is UTF-8."""

from __future__ import annotations

import re
from pathlib import Path

import webencodings

from tilefit.errors import Error
from tilefit.files.foreign import refuse_foreign
from tilefit.files.reading import read_file

_BINARY = re.compile(r"[\x01-\x08]|\A.{0,3}\x00")
_LARGEST_TEXT = 256 << 20


def decode_text(content: memoryview, name: Path | str, errors: str = "strict") -> str:
    """Its lines end in a line feed. `errors` is as for `bytes.decode`."""
    try:
        text: str = webencodings.decode(bytes(content), "utf-8", errors)[0]
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        problem = f"line {line} is not valid {error.encoding.upper()}"
        raise Error(f"{name}: {problem}; save the file as UTF-8") from None
    return text.replace("\r\n", "\n").replace("\r", "\n")


def text_start(content: memoryview) -> str | None:
    """The first few characters, or None if the file is binary."""
    start = decode_text(content[:64], "", "replace")
    return None if _BINARY.search(start) else start


def read_text(path: Path | str, wanted: str) -> str:
    """`wanted` says what the file should be, as in "a flag file"."""
    content = read_file(Path(path), wanted, most=_LARGEST_TEXT)
    refuse_foreign(content, path, wanted)
    if len(content) > _LARGEST_TEXT:
        raise Error(f"{path}: the file is too large to be {wanted}")
    if "\0" in (text := decode_text(content, path)):
        raise Error(f"{path}: the file is not {wanted}: it is not text")
    return text
