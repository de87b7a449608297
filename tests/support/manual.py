"""Reads the manual's pages, and follows their fenced blocks as a reader would."""

import re
import shlex
from pathlib import Path
from typing import NamedTuple

from support.paths import DOCS, ROOT

PAGES = [ROOT / "README.md", *sorted(DOCS.rglob("*.md"))]
BLOCK = re.compile(r"^(<!-- not run: .*? -->\n)?```(\w*)\n(?s:(.*?))^```", re.MULTILINE)


class Block(NamedTuple):
    language: str
    text: str
    line: int
    runs: bool


def blocks(text):
    for match in BLOCK.finditer(text):
        yield Block(match[2], match[3], text.count("\n", 0, match.start(3)), not match[1])


def prose(page):
    return BLOCK.sub("", page.read_text())


def follow(text, folder, runners):
    """A block that starts with a file's name is appended to that file. Others go to a runner."""
    for block in blocks(text):
        if named := re.match(r"(?:#|//) (\S+\.\w+)\n", block.text):
            with Path(folder, named[1]).open("a") as file:
                file.write(block.text[named.end() :])
        elif block.runs and block.language in runners:
            runners[block.language](block)


def words(text):
    """Without the figures that stand alone, which move with the cost model."""
    return " ".join(re.sub(r"(?<![\w.])\d[\d,.]*\b", "N", text).split())


def replay(session, run):
    """Each line that a console block shows must be in what `run` gives for its command."""
    for entry in re.split(r"^\$ ", session, flags=re.MULTILINE)[1:]:
        command, *shown = entry.splitlines()
        printed = run(shlex.split(command))
        for line in shown:
            assert line == "..." or words(line) in words(printed), f"{line}\nis not in\n{printed}"
