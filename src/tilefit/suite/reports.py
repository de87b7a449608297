"""A run for people and for CI: a summary, Markdown and JUnit."""

from __future__ import annotations

import os
import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from xml.etree import ElementTree

from tilefit.errors import Error
from tilefit.files.atomic import write_atomically
from tilefit.suite.causes import Finding, by_failure, normalized, one_line
from tilefit.suite.records import Record, Results
from tilefit.wording import printable

COLUMNS = "target", "passed", "ran unchecked", "compiled only", "failed as expected", "failed"
_TITLE = "tilefit suite"


def verdict(record: Record) -> str:
    if record.status == "failed":
        return "failed as expected" if record.expected_failure else "failed"
    return {"ran": "ran unchecked", "compiled": "compiled only"}.get(record.status, "passed")


def totals(results: Results) -> list[list[str | int]]:
    counts = Counter((record.target, verdict(record)) for record in results.cases)
    return [[t, *(counts[t, column] for column in COLUMNS[1:])] for t in results.settings.targets]


def findings(results: Results) -> list[Finding]:
    """What needs a look: unexpected failures and passes, and why cases did not run."""
    records = results.cases
    found = by_failure([record for record in records if record.is_unexpected_failure], records)
    if passes := [record for record in records if record.is_unexpected_pass]:
        found.append(Finding("unexpected pass", passes, ""))
    unrun: defaultdict[str, list[Record]] = defaultdict(list)
    for record in records:
        if record.status == "compiled":
            unrun[normalized(record.note or "")].append(record)
    return found + [Finding("compiled only", each, each[0].note or "") for each in unrun.values()]


def duration(seconds: float) -> str:
    scale, unit = (1, "s") if seconds >= 1 else (1e3, "ms") if seconds >= 1e-3 else (1e6, "us")
    return f"{seconds * scale:.{0 if seconds * scale >= 100 else 1}f} {unit}"


def _text(text: str) -> str:
    """A reference is a character to every renderer, and never markup, a link or a mention."""
    markup = r"[\\`*\[\]<>&|~#$@!]|(?<![^\W_])_|_(?![^\W_])|:(?=//|[a-z]\w*:)|(?<=www)\.|^[-+]"
    return re.sub(markup, lambda match: f"&#{ord(match[0])};", printable(text))


def _table(columns: Sequence[str], rows: Iterable[Sequence[str | int | None]]) -> Iterator[str]:
    yield f"| {' | '.join(columns)} |"
    yield "|---" * len(columns) + "|"
    for row in rows:
        cells = (f"{cell:,}" if isinstance(cell, int) else _text(cell or "") for cell in row)
        yield f"| {' | '.join(cells)} |"
    yield ""


def _row(record: Record) -> list[str | int | None]:
    used = record.budgets
    return [
        record.case,
        record.target,
        verdict(record),
        record.stage,
        duration(record.compile.seconds) if record.compile else None,
        duration(record.latency.seconds) if record.latency else None,
        *((used.stack_bytes, used.shared_bytes, used.spill_bytes) if used else [None] * 3),
        one_line(record.error or record.note or ""),
    ]


def markdown(results: Results) -> str:
    lines = [f"# {_TITLE}", "", _text(f"{results.producer}, {results.started}"), ""]
    lines += _table(COLUMNS, totals(results))
    if found := findings(results):
        rows = ((each.heading, each.records[0].case, one_line(each.example)) for each in found)
        lines += ["## Findings", "", *_table(("finding", "first case", "message"), rows)]
    columns = (
        "case",
        "target",
        "verdict",
        "stage",
        "compile",
        "latency",
        "stack",
        "shared",
        "spills",
    )
    ordered = sorted(results.cases, key=lambda record: not record.is_unexpected_failure)
    return "\n".join([*lines, "## Cases", "", *_table((*columns, "message"), map(_row, ordered))])


def _add_case(suite: ElementTree.Element, record: Record) -> None:
    names = {"classname": printable(record.target), "name": printable(record.case)}
    case = ElementTree.SubElement(suite, "testcase", names, time=f"{record.seconds:.3f}")
    said = record.error or record.note or ""
    message = printable(f"{verdict(record)} at {record.stage}: {one_line(said)}")
    if record.is_unexpected_failure:
        failure = ElementTree.SubElement(case, "failure", message=message, type=str(record.failure))
        failure.text = "\n".join(map(printable, said.split("\n")))
    elif record.status in ("failed", "compiled"):
        ElementTree.SubElement(case, "skipped", message=message)
    if record.is_unexpected_pass or record.status == "ran":
        note = "unexpected pass" if record.is_unexpected_pass else message
        ElementTree.SubElement(case, "system-out").text = note


def junit(results: Results) -> bytes:
    root = ElementTree.Element("testsuites", name=_TITLE)
    for target in results.settings.targets:
        records = [record for record in results.cases if record.target == target]
        suite = ElementTree.SubElement(root, "testsuite", name=printable(target))
        suite.set("time", f"{sum(record.seconds for record in records):.3f}")
        for record in records:
            _add_case(suite, record)
    tags = {"tests": "testcase", "failures": "failure", "errors": "error", "skipped": "skipped"}
    for element in (root, *root):
        for name, tag in tags.items():
            element.set(name, str(sum(1 for _ in element.iter(tag))))
    ElementTree.indent(root)
    return bytes(ElementTree.tostring(root, "utf-8", xml_declaration=True)) + b"\n"


def report_paths(output: Path) -> list[Path]:
    return [output.with_name(output.name.removesuffix(".json") + end) for end in (".md", ".xml")]


def check_report_paths(output: Path) -> None:
    """The user did not name these files, so only our own are replaced."""
    for path in filter(os.path.exists, report_paths(output)):
        start = b""
        if path.is_file():
            with suppress(OSError), path.open("rb") as file:
                start = file.read(100)
        if _TITLE.encode() not in start:
            raise Error(f"{path}: a report would overwrite the file; give -o another name")


def remove_reports(output: Path) -> None:
    for path in report_paths(output):
        with suppress(OSError):
            path.unlink()


def write_reports(output: Path, results: Results) -> None:
    contents = markdown(results).encode(), junit(results)
    for path, content in zip(report_paths(output), contents, strict=True):
        write_atomically(path, [content])
