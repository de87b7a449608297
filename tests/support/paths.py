"""Where things are in the checkout."""

from pathlib import Path

TESTS = Path(__file__).resolve().parents[1]
ROOT = TESTS.parent
DOCS = ROOT / "docs"
RELEASED = TESTS / "released"
# Public suites and reported models. The tests that read them are skipped without them.
SHARED = ROOT.parent / "shared"
