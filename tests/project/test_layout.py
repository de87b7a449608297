"""The tests lie where their subjects do, and share code only through tests/support."""

import re

from support.paths import ROOT, TESTS

PACKAGE = ROOT / "src" / "tilefit"
# The public functions, whole models, the project's own promises, and the helpers.
OTHER_FOLDERS = {"api", "models", "project", "support"}


def test_each_folder_is_one_of_the_package():
    folders = {path.parent.relative_to(TESTS) for path in TESTS.rglob("test_*.py")}
    strays = (x for x in folders if not x.parts or not (PACKAGE / x).is_dir())
    assert [x for x in strays if OTHER_FOLDERS.isdisjoint(x.parts[:1])] == []


def test_nothing_imports_a_test_file():
    pattern = re.compile(r"^\s*(from|import) [\w., ]*\btest_\w+", re.M)
    files = [*TESTS.rglob("*.py"), *(ROOT / "benchmarks").glob("*.py")]
    assert [path for path in files if pattern.search(path.read_text())] == []
