"""The one decoder for users' text, in whichever encoding and line ends it was saved."""

from __future__ import annotations

import codecs
import re
from collections.abc import Iterator
from pathlib import Path

from tilefit.errors import Error
from tilefit.files.foreign import refuse_foreign
from tilefit.files.reading import read_file

# Without a mark, the zeros of the first character tell: all our formats start in ASCII.
_WIDE = {
    "utf-32-le": re.compile(rb"(?:\xff\xfe|[^\0]\0)\0\0"),
    "utf-32-be": re.compile(rb"\0\0(?:\xfe\xff|\0[^\0])"),
    "utf-16-le": re.compile(rb"\xff\xfe|[^\0]\0"),
    "utf-16-be": re.compile(rb"\xfe\xff|\0[^\0]"),
}
_MARKS = re.compile(rb"(?:\xef\xbb\xbf)*")
_LONE_RETURN = re.compile(rb"\r[^\n]")
_CONTROL = re.compile(rb"[\1-\x08]|\A.{0,3}\0")
_PIECE = 1 << 18
_LARGEST_TEXT = 256 << 20


def _as_windows_1252(error: UnicodeError) -> tuple[str, int]:
    assert isinstance(error, UnicodeDecodeError)
    return error.object[error.start : error.end].decode("cp1252", "replace"), error.end


codecs.register_error("tilefit-1252", _as_windows_1252)


def pieces(content: memoryview) -> Iterator[bytes]:
    """To search faster than a pattern does. They overlap, so that no character is missed."""
    return (bytes(content[at : at + _PIECE + 3]) for at in range(0, len(content), _PIECE))


def as_utf8(content: memoryview) -> memoryview:
    """With no mark, and a line feed at each line's end. It is copied only if it must change."""
    if wide := next((name for name, start in _WIDE.items() if start.match(content)), None):
        content = memoryview(str(content, wide, "replace").encode())
    marks = _MARKS.match(content)
    assert marks
    content = content[marks.end() :]
    if any(b"\r" in piece and _LONE_RETURN.search(piece) for piece in pieces(content)):
        content = memoryview(re.sub(rb"\r{0,2}\n|\r", b"\n", content))
    return content[:-1] if bytes(content[-1:]) == b"\x1a" else content  # `copy a+b c` adds it


def is_text(content: memoryview) -> bool:
    """Judged by its start."""
    return not _CONTROL.search(as_utf8(content[:64]))


def decode(content: memoryview) -> str:
    """Bytes that are not UTF-8 are taken as Windows-1252, which includes Latin-1's letters."""
    return str(content, "utf-8", "tilefit-1252")


def read_text(path: Path | str, wanted: str) -> str:
    """`wanted` says what the file should be, as in "a flag file"."""
    content = read_file(Path(path), wanted, most=_LARGEST_TEXT)
    refuse_foreign(content, path, wanted)
    if len(content) > _LARGEST_TEXT:
        raise Error(f"{path}: the file is too large to be {wanted}")
    text = decode(as_utf8(content))
    if "\0" in text:
        raise Error(f"{path}: the file is not {wanted}: it is not text")
    return text.replace("\r\n", "\n")
