"""MLIR source as bytes. It may be huge, so a clean file is never copied or decoded whole."""

from __future__ import annotations

import bisect
import re

from tilefit.errors import Error, Location
from tilefit.files.pipes import display_name
from tilefit.files.text import as_utf8, decode, is_text, pieces

_NEWLINE = re.compile(b"\n")
_FIRST_WORD = re.compile(
    rb"(?:\s|//[^\n]*\n)*+"
    rb'(?:[#!][\w.$-]+\s*=|(?:builtin\.)?module\b|"?(?:builtin|func|util|hal|ml_program)\.\w|func\s+@|\{-#|//)'
)
_FENCE = re.compile(rb"^[ \t]*+(?P<fence>```++|~~~++)[\w \t+-]*+\r?\n", re.MULTILINE)
_BLOCK = re.compile(
    _FENCE.pattern + rb"(?P<code>(?:(?![ \t]*+(?P=fence))[^\n]*+(?:\n|\Z))*+)[^\n]*", re.MULTILINE
)
# Text that was copied from a web page, or joined from files with marks, has these between tokens.
_ODD_SPACE = re.compile(b"|".join(c.encode() for c in "\xa0\u200b\u202f\ufeff"))
_STRING_OR_ODD_SPACE = re.compile(rb'("(?:[^"\\\n]++|\\.)*+")|' + _ODD_SPACE.pattern)
_COLOUR = re.compile(rb"\x1b\[[0-9;]*[mK]")  # in a terminal's log
_MOST_PROSE = 1 << 16
_LONGEST_COUNTED = 1000  # further along a line, a column is in bytes
_BEFORE, _AFTER = 40, 60  # how much of a line is shown around a column


def _unfenced(text: memoryview, name: str) -> memoryview:
    """Markdown's one block of MLIR, on the lines where it stood."""
    blocks = [x for x in _BLOCK.finditer(text) if _FIRST_WORD.match(text, *x.span("code"))]
    starts = [bytes(text[: block.start("code")]).count(b"\n") for block in blocks[:2]]
    if len(blocks) > 1:
        lines = f"at lines {starts[0] + 1} and {starts[1] + 1}"
        raise Error(f"{name}: the Markdown has several blocks of MLIR, {lines}; keep one")
    return memoryview(b"\n" * starts[0] + blocks[0]["code"]) if blocks else text


def as_mlir(content: memoryview, name: str = "<text>") -> memoryview | None:
    """The content as plain UTF-8, if it starts as MLIR text does."""
    if not is_text(content):
        return None
    text = as_utf8(content)
    if _COLOUR.search(text, 0, _MOST_PROSE):
        text = memoryview(_COLOUR.sub(b"", text))
    if any(not piece.isascii() and _ODD_SPACE.search(piece) for piece in pieces(text)):
        text = memoryview(_STRING_OR_ODD_SPACE.sub(lambda match: match[1] or b" ", text))
    if _FENCE.search(text, 0, _MOST_PROSE):
        text = _unfenced(text, name)
    return text if _FIRST_WORD.match(text) else None


class Text:
    def __init__(self, data: memoryview, name: str) -> None:
        self.data, self.name = data, display_name(name)
        self._line_starts = [0]
        self._newlines = _NEWLINE.finditer(data)

    def location(self, offset: int, op: str = "") -> Location:
        starts = self._line_starts
        while starts[-1] <= offset and (newline := next(self._newlines, None)):
            starts.append(newline.end())
        line = bisect.bisect_right(starts, offset)
        start = starts[line - 1]
        end = starts[line] - 1 if line < len(starts) else len(self.data)
        first, last = max(start, offset - _BEFORE), min(end, offset + _AFTER)
        before = "..." * (first > start) + self._shown(first, offset)
        after = self._shown(offset, last).rstrip() + " ..." * (last < end)
        leading = self.data[start:offset]
        column = len(leading if len(leading) > _LONGEST_COUNTED else decode(leading)) + 1
        return Location(self.name, op, "", line, column, before + after, len(before))

    def _shown(self, start: int, end: int) -> str:
        text = decode(self.data[start:end])
        return text if text.isprintable() else "".join(c if c.isprintable() else " " for c in text)
