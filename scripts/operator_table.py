"""Writes docs/onnx-operators.md from the table of lowerings."""

from pathlib import Path

import tilefit.frontends.onnx.lowerings  # noqa: F401  (fills the table)
from tilefit.frontends.onnx.table import LIMITS, LOWERINGS

PAGE = Path(__file__).resolve().parents[1] / "docs" / "onnx-operators.md"
HEAD = """\
# ONNX operators

`python scripts/operator_table.py` writes this page. [ONNX models](onnx.md) has the general rules.

| Operator | Limit |
|---|---|
"""


def page() -> str:
    return HEAD + "".join(f"| `{name}` | {LIMITS.get(name, '')} |\n" for name in sorted(LOWERINGS))


if __name__ == "__main__":
    PAGE.write_text(page())
