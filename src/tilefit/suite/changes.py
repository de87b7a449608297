"""What got worse and what got better between two runs."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from tilefit.suite import slowdowns
from tilefit.suite.causes import Finding, by_failure, by_trait
from tilefit.suite.records import STAGES, Record, Results, Settings
from tilefit.suite.reports import duration
from tilefit.suite.sketches import change
from tilefit.wording import counted

Pairs = Sequence[tuple[Record, Record]]

_PROOF = ("compiled", "ran", "passed")
# A fix is a regression from the new run to the old.
_FIXES = {
    "slower": "faster",
    "slower to compile": "faster to compile",
    "no longer run": "now run",
    "no longer checked": "now checked",
    "kernels fall back": "kernels no longer fall back",
    "kernels spill": "kernels no longer spill",
}
_BY_TRAIT = ("slower", "slower to compile")


@dataclass(frozen=True)
class Changes:
    compared: int
    regressions: list[Finding]
    fixes: list[Finding]
    others: list[Finding]
    notes: list[str]


def _progress(record: Record) -> tuple[int, bool]:
    """Of two failures at one stage, a clear refusal is the better."""
    return STAGES.index(record.stage), record.failure == "refused"


def _is_timed_alike(old: Record, new: Record) -> bool:
    return (old.fingerprint, old.machine, old.device) == (new.fingerprint, new.machine, new.device)


def _losses(old: Record, new: Record, is_timed: bool) -> Iterator[tuple[str, str]]:
    """How `new` is worse than `old`, short of failing."""
    statuses = old.status, new.status
    if "failed" not in statuses and _PROOF.index(new.status) < _PROOF.index(old.status):
        yield "no longer run" if new.status == "compiled" else "no longer checked", new.note or ""
    if old.budgets and new.budgets and old.fingerprint == new.fingerprint:
        for title, before, after in (
            ("kernels fall back", old.budgets.fallbacks, new.budgets.fallbacks),
            ("kernels spill", old.budgets.spills, new.budgets.spills),
        ):
            if len(after) > len(before):
                yield title, ", ".join(Counter(after) - Counter(before))
    if is_timed and _is_timed_alike(old, new):
        if old.latency and new.latency and slowdowns.is_slower(old.latency, new.latency):
            yield "slower", ""
        if old.compile and new.compile and slowdowns.compiles_slower(old.compile, new.compile):
            yield "slower to compile", ""


def _seconds(title: str, record: Record) -> float:
    if title == "slower":
        return min(record.latency.rounds) if record.latency else 0
    return record.compile.cpu_seconds if record.compile else 0


def _shifts(pairs: Pairs, is_timed: bool, *, better: bool) -> list[Finding]:
    groups: defaultdict[tuple[str, str], list[tuple[Record, Record, str]]] = defaultdict(list)
    directed = [(new, old) if better else (old, new) for old, new in pairs]
    for (old, new), (first, second) in zip(pairs, directed, strict=True):
        for title, detail in _losses(first, second, is_timed):
            families = f"{detail} " if title.startswith("kernels") else ""
            groups[title, families].append((old, new, "" if families or better else detail))
    findings, everything = [], [new for _, new in pairs]
    timed = [(a, b) for a, b in directed if is_timed and _is_timed_alike(a, b)]
    compiled = [(a.compile, b.compile) for a, b in timed if a.compile and b.compile]
    if factor := slowdowns.all_compile_slower(compiled):
        groups.pop(("slower to compile", ""), None)
        title = f"{factor:.2f}x {'faster' if better else 'slower'} to compile, all over"
        findings.append(Finding(title, [b for a, b in timed if a.compile and b.compile], ""))
    for (kind, families), group in groups.items():
        title = families + (_FIXES[kind] if better else kind)
        if kind not in _BY_TRAIT:
            findings.append(Finding(title, [new for _, new, _ in group], group[0][2]))
            continue
        times = [(new, _seconds(kind, old), _seconds(kind, new)) for old, new, _ in group]
        times.sort(key=lambda each: min(each[1] / each[2], each[2] / each[1]))
        examples = [(new, f"{duration(a)} to {duration(b)} ({b / a:.2f}x)") for new, a, b in times]
        findings += by_trait(title, examples, everything)
    return findings


def _changed_results(pairs: Pairs) -> list[Finding]:
    examples = []
    for old, new in pairs:
        if (old.fingerprint, old.inputs) == (new.fingerprint, new.inputs):
            changes = enumerate(map(change, old.sketches, new.sketches))
            examples += [(new, f"result {n} {text}") for n, text in changes if text][:1]
    return by_trait("changed results", examples, [new for _, new in pairs])


def _timing_differences(old: Settings, new: Settings) -> list[str]:
    names = "threads", "jobs", "limits", "precise"
    return [name for name in names if getattr(old, name) != getattr(new, name)]


def _notes(pairs: Pairs, settings: list[str]) -> Iterator[str]:
    if settings:
        yield f"times are not compared, since the runs differ in {' and '.join(settings)}"
    if count := sum(a.fingerprint != b.fingerprint for a, b in pairs):
        yield f"the files of {counted(count, 'result')} have changed; only verdicts are compared"
    ran = [(a, b) for a, b in pairs if a.compile and b.compile]
    places = [(a.machine, b.machine) for a, b in ran]
    places += [(a.device, b.device) for a, b in ran if a.device and b.device]
    for before, after in dict.fromkeys(places):
        if before != after:
            yield f"times on {before} are not compared with those on {after}"


def find_changes(old: Results, new: Results) -> Changes:
    before, after = ({record.key: record for record in run.cases} for run in (old, new))
    pairs = [(before[key], record) for key, record in after.items() if key in before]
    settings = _timing_differences(old.settings, new.settings)
    failing = [(a, b) for a, b in pairs if a.status == b.status == "failed"]
    broken = [b for a, b in pairs if a.status != b.status == "failed"]
    mended = [(a, b) for a, b in pairs if b.status != a.status == "failed"]
    # A case that stops short of where it failed is not known to be fixed.
    unrun = [b for a, b in mended if b.status == "compiled" and _is_past_compiling(a)]
    fixed = [a for a, b in mended if b.status != "compiled" or not _is_past_compiling(a)]

    regressions = by_failure(broken, new.cases)
    worse = [b for a, b in failing if _progress(b) < _progress(a)]
    regressions += by_failure(worse, new.cases, "fails sooner or worse, ")
    regressions += _changed_results(pairs) + _shifts(pairs, not settings, better=False)
    if vanished := [record for key, record in before.items() if key not in after]:
        regressions.append(Finding("vanished", vanished, ""))

    fixes = by_failure(fixed, old.cases) + _shifts(pairs, not settings, better=True)
    further = [b for a, b in failing if _progress(b) > _progress(a)]
    others = by_failure(further, new.cases, "fails later or more clearly, ")
    if unrun:
        others.append(Finding("failed, and is now compiled only", unrun, unrun[0].note or ""))
    added = [record for key, record in after.items() if key not in before]
    others += by_failure([r for r in added if r.status == "failed"], new.cases, "new, ")
    if working := [record for record in added if record.status != "failed"]:
        others.append(Finding("new", working, ""))
    return Changes(len(pairs), regressions, fixes, others, list(_notes(pairs, settings)))


def _is_past_compiling(record: Record) -> bool:
    return STAGES.index(record.stage) > STAGES.index("compile")
