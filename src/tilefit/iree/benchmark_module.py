"""Time the functions of a module, as iree-benchmark-module does."""

from __future__ import annotations

import math
import re
import sys
import time
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from tilefit.errors import Error, warn
from tilefit.files.atomic import write_atomically
from tilefit.files.ledger import will_write
from tilefit.ir.dtypes import Array
from tilefit.ir.evaluation import evaluate
from tilefit.iree.benchmark_report import FORMATS, UNITS, Record, Timing, make_records
from tilefit.iree.flags import Flag, Given, Ignored, Refused, Syntax
from tilefit.iree.loading import LOADING_FLAGS, Loaded, list_devices
from tilefit.iree.results import RESULT_FLAGS, ResultHandler, will_write_results
from tilefit.runtime.gpu.array import DeviceArray
from tilefit.runtime.initializers import DEFAULTS, OVERRIDING
from tilefit.tools.calling import Call
from tilefit.tools.timing import time_calls
from tilefit.wording import quote, reason

_SECONDS = 0.5
_FLAGS = (
    Flag("batch_size=", "make calls in multiples of this number; times are for one call"),
    Flag("benchmark_repetitions=", "how often to measure; several also give mean and spread"),
    Flag("benchmark_min_time=", f"seconds, or calls as in 10x; the default is {_SECONDS}s"),
    Flag("benchmark_min_warmup_time=", "seconds to run before measuring"),
    Flag("benchmark_format=", "what to print: console, json or csv"),
    Flag("benchmark_out=", "a file to write the report to as well"),
    Flag("benchmark_out_format=", "its format; the default is json"),
    Flag("time_unit= benchmark_time_unit=", "ns, us, ms or s; the default is ms"),
    Flag("benchmark_report_aggregates_only", "leave out the single repetitions"),
    Flag("benchmark_display_aggregates_only", "the same, but keep them in --benchmark_out"),
    Flag("benchmark_filter=", "time only the benchmarks whose names match this pattern"),
    Flag("benchmark_list_tests", "print the benchmarks' names, and run nothing"),
    Flag("benchmark_dry_run", "make one call of each"),
    Flag("enable_output_processing", "handle the last call's results as run-module does"),
    Refused("batch_concurrency=", "calls are made one after another", ("1",)),
    Refused("benchmark_context= benchmark_perf_counters=", "the report has only times"),
    Ignored("benchmark_color benchmark_counters_tabular benchmark_enable_random_interleaving v="),
)
SYNTAX = Syntax("benchmark-module", "", (*LOADING_FLAGS, *_FLAGS, *RESULT_FLAGS))


@dataclass(frozen=True)
class _Plan:
    batch_size: int
    repetitions: int
    warmup_seconds: float
    seconds: float
    calls: int

    @staticmethod
    def of(given: Given) -> _Plan:
        if given.switch("benchmark_dry_run"):
            return _Plan(1, 1, 0, 0, 1)
        counted = re.fullmatch(r"([1-9][0-9]{0,17})x", given.text("benchmark_min_time"))
        return _Plan(
            given.count("batch_size", 1, least=1),
            given.count("benchmark_repetitions", 1, least=1),
            given.number("benchmark_min_warmup_time", 0, "s"),
            0 if counted else given.number("benchmark_min_time", _SECONDS, "s"),
            int(counted[1]) if counted else 1,
        )


class _Benchmark:
    def __init__(self, function: str, call: Call) -> None:
        self.name, self.call = f"BM_{function}/process_time/real_time", call
        self.results: Sequence[Array | DeviceArray] = ()

    def _run(self) -> None:
        self.results = self.call.run()

    def _time(self, calls: int) -> Timing:
        cpu = time.process_time()
        real = time_calls(self._run, calls)
        return Timing(calls, real, time.process_time() - cpu)

    def _time_at_least(self, seconds: float, calls: int, batch_size: int) -> Timing:
        """Trials that end too soon are dropped, and serve to warm up."""
        while (timing := self._time(math.ceil(calls / batch_size) * batch_size)).real < seconds:
            calls = math.ceil(timing.iterations * min(1.4 * seconds / timing.real, 10))
        return timing

    def measure(self, plan: _Plan) -> list[Timing]:
        if plan.warmup_seconds:
            self._time_at_least(plan.warmup_seconds, 1, 1)
        first = self._time_at_least(plan.seconds, plan.calls, plan.batch_size)
        return [first, *(self._time(first.iterations) for _ in range(plan.repetitions - 1))]


def _benchmarks(given: Given, loaded: Loaded) -> list[_Benchmark]:
    if given.text("function") or given.every("input"):
        return [_Benchmark(*loaded.call_of(given))]
    # A dumped dispatch is timed without inputs in IREE, and its bindings are inputs here.
    benchmarks = []
    for function, signature in enumerate(loaded.signatures):
        if signature.names[0] in (OVERRIDING, DEFAULTS):
            continue
        if not all(isinstance(extent, int) for port in signature.inputs for extent in port.shape):
            continue
        name = signature.names[0]
        zeros = [
            np.full([evaluate(extent, {}) for extent in port.shape], 0, port.dtype.numpy)
            for port in signature.inputs
        ]
        if zeros:
            print(f"note: no --input is given, so {quote(name)} runs on zeros", file=sys.stderr)
        benchmarks.append(_Benchmark(name, loaded.call(function, zeros)))
    if not benchmarks:
        raise Error("the inputs have dynamic shapes, so each needs an --input")
    return benchmarks


def _filtered(benchmarks: list[_Benchmark], pattern: str) -> list[_Benchmark]:
    """A leading `-` keeps those that do not match."""
    try:
        matches = re.compile("" if pattern == "all" else pattern.removeprefix("-")).search
    except re.error as error:
        raise Error(f"--benchmark_filter {quote(pattern)}: {reason(error)}") from None
    kept = [each for each in benchmarks if bool(matches(each.name)) != pattern.startswith("-")]
    if not kept:
        raise Error(f"--benchmark_filter {quote(pattern)} leaves nothing to time")
    return kept


def _handlers(given: Given, benchmarks: list[_Benchmark]) -> dict[_Benchmark, ResultHandler]:
    if given.switch("enable_output_processing"):
        will_write_results(given.every("output") * len(benchmarks))
        return {each: ResultHandler(given, each.call.signature.outputs) for each in benchmarks}
    if given.every("output") or given.every("expected_output"):
        problem = "--output and --expected_output have no effect without --enable_output_processing"
        warn(problem)
    return {}


def _aggregates(records: list[Record]) -> list[Record]:
    return [record for record in records if record["run_type"] == "aggregate"] or records


def execute(given: Given) -> int:
    if list_devices(given):
        return 0
    plan, unit = _Plan.of(given), given.choice("time_unit", UNITS, "ms")
    display = FORMATS[given.choice("benchmark_format", FORMATS, "console")]
    save = FORMATS[given.choice("benchmark_out_format", FORMATS, "json")]
    saves_less = given.switch("benchmark_report_aggregates_only")
    displays_less = saves_less or given.switch("benchmark_display_aggregates_only")
    report_file = Path(name) if (name := given.text("benchmark_out")) else None
    will_write(report_file)
    loaded = Loaded(given, keep_on_device=True)  # IREE does not time copies either
    benchmarks = _filtered(_benchmarks(given, loaded), given.text("benchmark_filter"))
    if given.switch("benchmark_list_tests"):
        print("\n".join(benchmark.name for benchmark in benchmarks))
        return 0
    handlers = _handlers(given, benchmarks)
    records: list[Record] = []
    for family, benchmark in enumerate(benchmarks):
        records += make_records(benchmark.name, family, benchmark.measure(plan), unit)
    print(display(_aggregates(records) if displays_less else records))
    if report_file:
        report = save(_aggregates(records) if saves_less else records)
        write_atomically(report_file, [f"{report}\n".encode()])
    statuses = [
        handler.conclude([np.asarray(result) for result in benchmark.results])
        for benchmark, handler in handlers.items()
    ]
    return max(statuses, default=0)
