"""MLIR source as bytes. It may be huge, so nothing here copies or decodes more than a line."""

from __future__ import annotations

import bisect
import codecs
import re

from tilefit.errors import Location

_NEWLINE = re.compile(b"\n")
_FIRST_WORD = re.compile(
    rb"(?:\s|//[^\n]*\n)*+"
    rb'(?:[#!][\w.$-]+\s*=|(?:builtin\.)?module\b|"?(?:builtin|func|util|hal|ml_program)\.\w|func\s+@|\{-#|//)'
)
_BEFORE, _AFTER = 40, 60  # how much of a line is shown around a column


def as_mlir(content: memoryview) -> memoryview | None:
    """The content as UTF-8 without a byte-order mark, if it starts as MLIR text does."""
    if bytes(content[:2]) in (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE):
        content = memoryview(str(content, "utf-16", "replace").encode())
    content = content[3:] if bytes(content[:3]) == codecs.BOM_UTF8 else content
    return content if _FIRST_WORD.match(content) else None


class Text:
    def __init__(self, data: memoryview, name: str) -> None:
        self.data, self.name = data, name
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
        return Location(self.name, op, "", line, offset - start + 1, before + after, len(before))

    def _shown(self, start: int, end: int) -> str:
        text = str(self.data[start:end], "utf-8", "replace")
        return text if text.isprintable() else "".join(c if c.isprintable() else " " for c in text)
