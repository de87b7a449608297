"""MLIR source as bytes. A huge file in UTF-8 is never copied or decoded whole."""

from __future__ import annotations

import bisect
import re

from tilefit.errors import Location
from tilefit.files.pipes import display_name
from tilefit.files.text import decode_text, text_start
from tilefit.wording import printable

_NEWLINE = re.compile(b"\n")
_FIRST_WORD = re.compile(
    rb"(?:\s|//[^\n]*\n)*+"
    rb'(?:[#!][\w.$-]+\s*=|(?:builtin\.)?module\b|"?(?:builtin|func|util|hal|ml_program)\.\w|func\s+@|\{-#|//)'
)
_LEAST_READ_IN_PLACE = 16 << 20
_LONGEST_COUNTED = 1000  # further along a line, a column is in bytes
_BEFORE, _AFTER = 40, 60  # how much of a line is shown around a column


def as_mlir(content: memoryview, name: str = "<text>") -> memoryview | None:
    """The content as UTF-8, if it starts as MLIR text does."""
    if len(content) >= _LEAST_READ_IN_PLACE and _FIRST_WORD.match(content):
        return content
    if text_start(content) is None:
        return None
    # MLIR allows any bytes in comments and strings, so those that are not UTF-8 pass through.
    text = decode_text(content, name, "surrogateescape").encode(errors="surrogateescape")
    return memoryview(text) if _FIRST_WORD.match(text) else None


def _characters(data: memoryview) -> str:
    return str(data, "utf-8", "replace")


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
        before = ("..." if first > start else "") + self._shown(first, offset)
        after = self._shown(offset, last).rstrip() + (" ..." if last < end else "")
        leading = self.data[start:offset]
        column = len(leading if len(leading) > _LONGEST_COUNTED else _characters(leading)) + 1
        return Location(self.name, op, "", line, column, before + after, len(before))

    def _shown(self, start: int, end: int) -> str:
        """What cannot be seen, such as a no-break space, is spelt as an escape."""
        return printable(re.sub(r"[\t-\r]", " ", _characters(self.data[start:end])))
