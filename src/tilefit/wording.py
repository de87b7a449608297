"""Pieces of messages. What comes from a user's file stays short, and stays text."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

_MOST_LINES, _LONGEST_LINE = 12, 1900


def tidy(message: str) -> str:
    """Few lines of bounded length that steer no terminal, whatever a file has put into them."""

    def clipped(line: str) -> str:
        half = _LONGEST_LINE // 2 - 3
        return line if len(line) <= _LONGEST_LINE else f"{line[:half]} ... {line[-half:]}"

    lines = message.split("\n")
    if len(lines) > _MOST_LINES:
        lines[_MOST_LINES - 2 : -1] = ["  ..."]
    return "\n".join(clipped(printable(clipped(line))) for line in lines)


def bare(text: str) -> str:
    """As `quote`, for a name that needs no quotes."""
    return printable(text if len(text) <= 80 else text[:77] + "...")


def quote(text: object, limit: int = 80) -> str:
    """Users' text, made safe for one line of a terminal."""
    text = str(text)
    return repr(text if len(text) <= limit else "..." + text[3 - limit :])


def printable(text: str) -> str:
    """With escapes for what would break a line or steer a terminal."""
    if text.isprintable():
        return text
    return "".join(c if c.isprintable() else repr(c)[1:-1] for c in text)


def all_printable(data: Any) -> Any:
    """As `printable`, for each text within dictionaries, lists and tuples."""
    if isinstance(data, str):
        return printable(data)
    if isinstance(data, dict):
        return {printable(key): all_printable(value) for key, value in data.items()}
    if isinstance(data, (list, tuple)):
        return type(data)(map(all_printable, data))
    return data


def reason(error: BaseException) -> str:
    """One line that says why a library or the system refused."""
    if isinstance(error, RecursionError):
        return "it is nested too deeply"
    text = getattr(error, "strerror", None) or str(error) or type(error).__name__
    return (text.strip().splitlines() or [type(error).__name__])[0][:200]


def counted(count: int, noun: str, plural: str = "") -> str:
    return f"{count:,} {noun if count == 1 else plural or noun + 's'}"


def some_of(items: Iterable[str], most: int = 4) -> str:
    listed = list(items)
    rest = len(listed) - most
    return ", ".join(listed[:most]) + f" and {rest:,} more" * (rest > 0)
