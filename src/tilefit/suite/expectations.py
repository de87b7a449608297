"""The list of expected failures: lines of `TARGET CASE [STAGE]`, with globs and comments."""

from __future__ import annotations

import shlex
from collections.abc import Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase
from pathlib import Path

from tilefit.errors import Error
from tilefit.files.text import read_text
from tilefit.suite.records import STAGES, Record
from tilefit.wording import quote, reason


@dataclass(frozen=True)
class Expectation:
    target: str
    case: str
    stage: str | None = None

    def covers(self, record: Record) -> bool:
        pairs = (record.target, self.target), (record.case, self.case)
        if not all(name == glob or fnmatchcase(name, glob) for name, glob in pairs):
            return False
        if record.status == "failed":
            return self.stage in (None, record.stage)
        if record.status == "compiled":  # it might still fail where it can run
            return self.stage in STAGES[: STAGES.index("compile") + 1]
        return True


def read_expectations(path: Path) -> Sequence[Expectation]:
    text = read_text(path, "a list of expected failures")
    expectations = []
    for number, line in enumerate(text.splitlines(), 1):
        try:
            words = shlex.split(line, comments=True)
        except ValueError as error:
            raise Error(f"{path}:{number}: {reason(error).lower()}") from None
        if len(words) not in (0, 2, 3):
            raise Error(f"{path}:{number}: a line is TARGET CASE [STAGE], as in `cpu* test_dft*`")
        if words[2:] and words[2] not in STAGES:
            problem = f"unknown stage {quote(words[2])}; the stages are {', '.join(STAGES)}"
            raise Error(f"{path}:{number}: {problem}")
        expectations += [Expectation(*words)] if words else []
    return expectations
