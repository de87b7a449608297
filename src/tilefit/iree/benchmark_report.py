"""Timings in the formats of Google Benchmark, on which iree-benchmark-module is built."""

from __future__ import annotations

import json
import platform
import statistics
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from datetime import datetime
from typing import Any

from tilefit.system.limits import cpu_allowance
from tilefit.version import __version__

UNITS = {"ns": 1e9, "us": 1e6, "ms": 1e3, "s": 1.0}  # in a second
_SI_PREFIXES = ((1e9, "G"), (1e6, "M"), (1e3, "k"), (1.0, ""), (1e-3, "m"), (1e-6, "u"))

Record = dict[str, Any]  # an entry of "benchmarks" in the JSON format


@dataclass(frozen=True)
class Timing:
    """So many calls, and the seconds that they took in all."""

    iterations: int
    real: float
    cpu: float


def _variation(values: Sequence[float]) -> float:
    return statistics.stdev(values) / mean if (mean := statistics.fmean(values)) else 0.0


_AGGREGATES: dict[str, Callable[[Sequence[float]], float]] = {
    "mean": statistics.fmean,
    "median": statistics.median,
    "stddev": statistics.stdev,
    "cv": _variation,
}


def make_records(name: str, family: int, timings: Sequence[Timing], unit: str) -> list[Record]:
    """One for each repetition and, if there are several, one for each aggregate."""
    common: Record = {
        "name": name,
        "family_index": family,
        "per_family_instance_index": 0,
        "run_name": name,
        "run_type": "iteration",
        "repetitions": len(timings),
        "threads": 1,  # that call the function, however many then work on it
        "time_unit": unit,
    }
    figures = {
        "real_time": [each.real / each.iterations * UNITS[unit] for each in timings],
        "cpu_time": [each.cpu / each.iterations * UNITS[unit] for each in timings],
        "items_per_second": [each.iterations / each.real for each in timings],
    }
    records = [
        common
        | {"repetition_index": number, "iterations": timing.iterations}
        | {key: values[number] for key, values in figures.items()}
        for number, timing in enumerate(timings)
    ]
    for aggregate, summarise in _AGGREGATES.items() if len(timings) > 1 else ():
        described = {
            "name": f"{name}_{aggregate}",
            "run_type": "aggregate",
            "aggregate_name": aggregate,
            "aggregate_unit": "percentage" if aggregate == "cv" else "time",
            "iterations": len(timings),
        }
        records.append(common | described | {key: summarise(v) for key, v in figures.items()})
    return records


def _is_ratio(record: Record) -> bool:
    return record.get("aggregate_unit") == "percentage"


def _time_text(time: float) -> str:
    decimals = 3 if time < 1 else 2 if time < 10 else 1 if time < 100 else 0
    return f"{time:10.{decimals}f}"


def _rate_text(rate: float) -> str:
    scale, prefix = next((each for each in _SI_PREFIXES if rate >= each[0]), (1.0, ""))
    return f"{rate / scale:g}{prefix}/s"


def _console(records: Sequence[Record]) -> str:
    width = max(len(record["name"]) for record in records)
    heading = f"{'Benchmark':{width}} {'Time':>13} {'CPU':>15} {'Iterations':>12} UserCounters..."
    lines = ["-" * len(heading), heading, "-" * len(heading)]
    for record in records:
        times, rate = (record["real_time"], record["cpu_time"]), record["items_per_second"]
        if _is_ratio(record):
            cells, counter = [f"{100 * time:10.2f} %   " for time in times], f"{rate:.2%}"
        else:
            cells = [f"{_time_text(time)} {record['time_unit']:4}" for time in times]
            counter = _rate_text(rate)
        figures = f"{' '.join(cells)} {record['iterations']:10} items_per_second={counter}"
        lines.append(f"{record['name']:{width}} {figures}")
    return "\n".join(lines)


def _json(records: Sequence[Record]) -> str:
    context = {
        "date": datetime.now().astimezone().isoformat(timespec="seconds"),
        "host_name": platform.node(),
        "executable": "tilefit iree benchmark-module",
        "num_cpus": cpu_allowance(),
        "library_version": f"tilefit {__version__}",
        "library_build_type": "release",
        "json_schema_version": 1,
    }
    return json.dumps({"context": context, "benchmarks": records}, indent=2)


def _csv(records: Sequence[Record]) -> str:
    lines = [
        "name,iterations,real_time,cpu_time,time_unit,bytes_per_second,items_per_second,"
        "label,error_occurred,error_message"
    ]
    for record in records:
        name = record["name"].replace('"', '""')
        unit = "" if _is_ratio(record) else record["time_unit"]
        times = f"{record['real_time']:g},{record['cpu_time']:g},{unit}"
        lines.append(f'"{name}",{record["iterations"]},{times},,{record["items_per_second"]:g},,,')
    return "\n".join(lines)


FORMATS = {"console": _console, "json": _json, "csv": _csv}
