"""A check in a test program. Its operands are results, whose names say how to compare them."""

from __future__ import annotations

import re
from typing import NamedTuple

_NAME = re.compile(r"check([0-9]+)\.[01] (expect_\w+) line=([0-9]+) atol=(\S+) rtol=(\S+)")


class Expectation(NamedTuple):
    number: int
    test: str
    line: int
    atol: float
    rtol: float

    def result_name(self, operand: int) -> str:
        tolerances = f"atol={self.atol!r} rtol={self.rtol!r}"
        return f"check{self.number}.{operand} {self.test} line={self.line} {tolerances}"


def expectation_of(result_name: str) -> Expectation | None:
    if not (match := _NAME.fullmatch(result_name)):
        return None
    return Expectation(int(match[1]), match[2], int(match[3]), float(match[4]), float(match[5]))
