"""Find the regressions and fixes between two results of a suite."""

from __future__ import annotations

from argparse import ArgumentParser, Namespace
from pathlib import Path

from tilefit.wording import counted, printable


def configure(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add("old", type=Path, metavar="OLD.json", help="what `tilefit suite` wrote before")
    add("new", type=Path, metavar="NEW.json", help="and now; a regression gives exit status 1")
    add("--all", action="store_true", help="name every case of a finding")


def execute(options: Namespace) -> int:
    from tilefit.suite.changes import find_changes
    from tilefit.suite.records import read_results

    changes = find_changes(read_results(options.old), read_results(options.new))
    for label, findings in (
        ("regression", changes.regressions),
        ("fix", changes.fixes),
        ("change", changes.others),
    ):
        for finding in findings:
            print(f"{label}: " + "\n".join(finding.lines(options.all)))
    for note in changes.notes:
        print(f"note: {printable(note)}")
    regressions = counted(len(changes.regressions), "regression")
    fixes = counted(len(changes.fixes), "fix", "fixes")
    print(f"{regressions} and {fixes} in {counted(changes.compared, 'result')}")
    return 1 if changes.regressions else 0
