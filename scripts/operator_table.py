"""Writes docs/reference/onnx-operators.md from the table of lowerings."""

from pathlib import Path

import tilefit.frontends.onnx.lowerings  # noqa: F401  (fills the table)
from tilefit.frontends.onnx.functions import expanded_operators
from tilefit.frontends.onnx.table import LIMITS, LOWERINGS

PAGE = Path(__file__).resolve().parents[1] / "docs/reference/onnx-operators.md"
EXPANDED = "Runs as the function body that ONNX defines"
HEAD = """\
# ONNX operators

`python scripts/operator_table.py` writes this page. [ONNX models](onnx.md) has the general rules.

| Operator | Limit |
|---|---|
"""


def page() -> str:
    rows = sorted([*LOWERINGS, *expanded_operators()])
    return HEAD + "".join(f"| `{name}` | {LIMITS.get(name, EXPANDED)} |\n" for name in rows)


if __name__ == "__main__":
    PAGE.write_text(page())
