"""Reads a command line as IREE's tools do, by a table that says what becomes of each flag."""

from __future__ import annotations

import difflib
import math
import re
import sys
import textwrap
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase

from tilefit.errors import Error
from tilefit.iree.flag_files import flag_file, response_file
from tilefit.wording import quote, some_of

_BOOLEANS = {"": True, "true": True, "1": True, "false": False, "0": False}
_DEEPEST_FLAG_FILE = 16


@dataclass(frozen=True)
class Flag:
    """A flag that we act on. Older spellings follow its name. A final `=` asks for a value."""

    spellings: str
    about: str
    is_needed: bool = True  # false if what it asks for happens anyway, so that nothing reads it

    @property
    def name(self) -> str:
        return self.spellings.split()[0].rstrip("=")


@dataclass(frozen=True)
class Ignored:
    """Flags that cannot change what the user gets. In any row `*` stands for any text."""

    spellings: str


@dataclass(frozen=True)
class Refused:
    """Flags that ask for what we cannot give, unless their value is one of `harmless`.

    If there are none, a switch may be false and another flag empty.
    """

    spellings: str
    why: str
    harmless: tuple[str, ...] = ()


Row = Flag | Ignored | Refused

_COMMON = (
    Flag("flagfile=", "read more flags from a file, one to a line"),
    Flag("help h help-hidden help-list", "print this page"),
    Flag("version", "print tilefit's version"),
)


@dataclass(frozen=True)
class Syntax:
    tool: str
    operand: str  # what a word without dashes is, if the tool takes one
    rows: Sequence[Row]  # the first that matches counts

    def spellings(self) -> Iterator[tuple[str, Row]]:
        for row in (*self.rows, *_COMMON):
            for spelling in row.spellings.split():
                yield spelling, row

    def find(self, name: str) -> tuple[Row, bool]:
        """The flag's row, and whether the flag needs a value."""
        for spelling, row in self.spellings():
            pattern = spelling.rstrip("=")
            if fnmatchcase(name, pattern) if "*" in pattern else name == pattern:
                return row, spelling.endswith("=")
        names = [spelling.rstrip("=") for spelling, _ in self.spellings() if "*" not in spelling]
        close = difflib.get_close_matches(name, names, n=1, cutoff=0.7)
        hint = f"did you mean {dashed(close[0])}?" if close else self.see_help
        raise Error(f"unknown flag {quote(dashed(name))}; {hint}")

    @property
    def see_help(self) -> str:
        return f"see `tilefit iree {self.tool} --help`"

    def help(self, about: str) -> str:
        lines = [f"usage: tilefit iree {self.tool} [FLAGS] {self.operand}".rstrip(), "", about, ""]
        for row in (*self.rows, *_COMMON):
            if isinstance(row, Flag):
                lines.append(f"  {dashed(row.spellings.split()[0]).replace('=', '=VALUE')}")
                lines.append(textwrap.indent(textwrap.fill(row.about, 72), " " * 6))
        return "\n".join(lines)


def dashed(name: str) -> str:
    return f"-{name}" if len(name.rstrip("=")) == 1 else f"--{name}"


def listed(names: Collection[str]) -> str:
    """Flags, few enough for one line."""
    return some_of(quote(dashed(name))[1:-1] for name in names)


def note_ignored(names: Collection[str], what: str) -> None:
    if names:
        print(f"note: flags that {what} are not needed: {listed(names)}", file=sys.stderr)


def choose(subject: str, value: str, choices: Collection[str]) -> str:
    if value not in choices:
        close = difflib.get_close_matches(value, list(choices), n=1)
        hint = f"did you mean {close[0]}?" if close else f"it can be {', '.join(choices)}"
        raise Error(f"{subject} cannot be {quote(value)}; {hint}")
    return value


@dataclass(frozen=True)
class Setting:
    row: Row
    spelling: str
    value: str


class Given:
    """What a command line says. Flags are asked for by their first name, and the last one wins."""

    def __init__(self) -> None:
        self.operand: str | None = None
        self.settings: list[Setting] = []
        self._read: set[str] = set()

    @property
    def unread(self) -> list[str]:
        """The flags that we should act on, and that nothing has asked for yet."""
        flags = ((each.spelling, each.row) for each in self.settings if isinstance(each.row, Flag))
        names = (name for name, row in flags if row.is_needed and row.name not in self._read)
        return list(dict.fromkeys(names))

    @property
    def ignored(self) -> list[str]:
        names = (each.spelling for each in self.settings if isinstance(each.row, Ignored))
        return list(dict.fromkeys(names))

    def every(self, name: str) -> list[str]:
        self._read.add(name)
        return [s.value for s in self.settings if isinstance(s.row, Flag) and s.row.name == name]

    def text(self, name: str, default: str = "") -> str:
        return [default, *self.every(name)][-1] or default

    def choice(self, name: str, choices: Collection[str], default: str) -> str:
        return choose(dashed(name), self.text(name, default), choices)

    def switch(self, name: str, default: bool = False) -> bool:
        values = self.every(name)
        if not values:
            return default
        if values[-1].lower() not in _BOOLEANS:
            raise Error(f"{dashed(name)} must be true or false, not {quote(values[-1])}")
        return _BOOLEANS[values[-1].lower()]

    def count(self, name: str, default: int, least: int = 0) -> int:
        text = self.text(name, str(default))
        if not re.fullmatch(r"[0-9]{1,18}", text) or int(text) < least:
            raise Error(f"{dashed(name)} must be a whole number from {least} up, not {quote(text)}")
        return int(text)

    def number(self, name: str, default: float, unit: str = "") -> float:
        text = self.text(name, str(default))
        try:
            if 0 <= (number := float(text.removesuffix(unit))) < math.inf:
                return number
        except ValueError:
            pass
        raise Error(f"{dashed(name)} must be a number from 0 up, not {quote(text)}")


def parse(syntax: Syntax, words: Sequence[str]) -> Given:
    given = Given()
    _read(syntax, iter(words), given, depth=0)
    return given


def _read(syntax: Syntax, words: Iterator[str], given: Given, depth: int) -> None:
    if depth > _DEEPEST_FLAG_FILE:
        raise Error("the flag files include each other without end")
    for word in words:
        if word == "--":
            for operand in words:
                _set_operand(syntax, operand, given)
        elif word.startswith("@") and syntax.operand:
            _read(syntax, iter(response_file(word[1:])), given, depth + 1)
        elif word == "-" or not word.startswith("-"):
            _set_operand(syntax, word, given)
        else:
            setting = _setting(syntax, word, words)
            if setting.spelling == "flagfile":
                _read(syntax, flag_file(setting.value), given, depth + 1)
            else:
                given.settings.append(setting)


def _setting(syntax: Syntax, word: str, rest: Iterator[str]) -> Setting:
    name, equals, value = word.removeprefix("-").removeprefix("-").partition("=")
    row, needs_value = syntax.find(name)
    if needs_value and not equals:
        following = next(rest, None)
        if following is None:
            raise Error(f"{dashed(name)} needs a value")
        value = following
    if isinstance(row, Refused):
        meaning = value if needs_value else str(_BOOLEANS.get(value.lower())).lower()
        if meaning and meaning not in (row.harmless or ("false",) * (not needs_value)):
            flag = f"{dashed(name)}={value}" if row.harmless else dashed(name)
            raise Error(f"{quote(flag)[1:-1]} is not supported: {row.why}")
    return Setting(row, name, value)


def _set_operand(syntax: Syntax, word: str, given: Given) -> None:
    if not syntax.operand:
        raise Error(f"{quote(word)} is not a flag; {syntax.see_help}")
    if given.operand is not None:
        both = f"{quote(given.operand)} and {quote(word)}"
        raise Error(f"{both} cannot both be the {syntax.operand}; write flags as --flag=value")
    given.operand = word
