"""Groups cases by cause, so that one fault in a hundred models is one finding."""

from __future__ import annotations

import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from tilefit.suite.records import Record
from tilefit.wording import counted, printable, some_of

_MOST_NAMED = 3
_NEARLY_ALL = 0.75
_LONGEST_LINE = 200
_PARTICULARS = (
    (r"(?m)^ *\d* \| .*", ""),  # an excerpt of the source
    (r"(?i)^[^\n]*?\.(onnx|mlir)(:\d+)*: ", ""),
    (r"""(?<!\w)('(\\.|[^'\\\n])*'|"(\\.|[^"\\\n])*")""", "_"),
    (r"^[\w.]+ _: |^[a-z_]+\.[\w.]+: ", ""),  # the op that met the fault
    (r"used (once|[\d,]+ times).*", ""),
    (r"\S*/\S*|\S+\.(bin|npy|pb|data|onnx|mlir)\b|[%@$][\w.#]+", "_"),
    (r"\b(\w+x|\([^()]*\)x|\?x)*(b?f|[su]?i)\d+\w*|\b0x[0-9a-f]+|-?\d[\d,.]*(e[-+]?\d+)?", "_"),
    (r"[\[(][_?, x]*[\])]|_([ ,x]+_)+", "_"),
    (r"\s+", " "),
)
_VERBS = {
    "refused": "refused",
    "mismatch": "wrong results",
    "fault": "internal fault",
    "crash": "crash",
    "timeout": "out of time",
    "memory": "out of memory",
}


@dataclass(frozen=True)
class Finding:
    title: str
    records: Sequence[Record]
    example: str  # of the first record

    @property
    def heading(self) -> str:
        cases = {record.case for record in self.records}
        targets = ", ".join(dict.fromkeys(record.target for record in self.records))
        return f"{self.title}: {counted(len(cases), 'case')} on {targets}"

    def lines(self, every_case: bool = False) -> Iterator[str]:
        yield printable(self.heading)
        first, *others = dict.fromkeys(record.case for record in self.records)
        yield "  " + printable(f"{first}: {one_line(self.example)}" if self.example else first)
        if others:
            yield f"  also {printable(some_of(others, len(others) if every_case else _MOST_NAMED))}"


def one_line(message: str) -> str:
    lines = re.sub(_PARTICULARS[0][0], "", message).split("\n")
    text = "; ".join(line.strip() for line in lines if line.strip())
    return text if len(text) <= _LONGEST_LINE else text[: _LONGEST_LINE - 3] + "..."


def normalized(message: str) -> str:
    """Without the names, paths, types and numbers that differ from model to model."""
    for pattern, replacement in _PARTICULARS:
        message = re.sub(pattern, replacement, message)
    return message.strip()


def _traits(record: Record) -> list[str]:
    return [*(f"{family} kernels" for family in record.families), *record.ops]


def by_trait(
    title: str, examples: Sequence[tuple[Record, str]], everything: Sequence[Record]
) -> list[Finding]:
    """By the kernel family or op that most of these cases have, and fewest of the others."""
    targets = {record.target for record, _ in examples}
    peers = [r for r in everything if r.target in targets and r.stage not in ("read", "import")]
    overall = Counter(trait for record in peers for trait in _traits(record))
    affected = Counter(trait for record, _ in examples for trait in _traits(record))
    is_shared = len(examples) in affected.values()
    if not is_shared and len(examples) > max(_NEARLY_ALL * len(peers), _MOST_NAMED):
        return [Finding(f"{title}, all over", [record for record, _ in examples], examples[0][1])]
    findings, left = [], list(examples)
    while left:
        counts = Counter(trait for record, _ in left for trait in _traits(record))
        scores = {t: n * affected[t] / max(overall[t], affected[t]) for t, n in counts.items()}
        shared = [t for t in scores if len({r.case for r, _ in left if t in _traits(r)}) > 1]
        best = max(shared, key=scores.__getitem__, default=None)
        group = [each for each in left if best is None or best in _traits(each[0])]
        left = [each for each in left if best is not None and best not in _traits(each[0])]
        where = f" with {best}" if best else ""
        findings.append(Finding(title + where, [record for record, _ in group], group[0][1]))
    return findings


def by_failure(
    records: Sequence[Record], everything: Sequence[Record], prefix: str = ""
) -> list[Finding]:
    """By the message. Where that tells nothing of the cause, by what the cases share."""
    groups: defaultdict[tuple[str, str], list[Record]] = defaultdict(list)
    for record in records:
        title = prefix + _VERBS[record.failure or "fault"]
        if record.failure == "mismatch":
            groups[title, ""].append(record)
        else:
            groups[f"{title} at {record.stage}", normalized(record.error or "")].append(record)
    findings = []
    for (title, _), group in groups.items():
        if group[0].failure in ("mismatch", "crash", "timeout"):
            findings += by_trait(title, [(r, r.error or "") for r in group], everything)
        else:
            findings.append(Finding(title, group, group[0].error or ""))
    return sorted(findings, key=lambda finding: -len(finding.records))
