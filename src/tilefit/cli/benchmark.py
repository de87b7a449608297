"""Time a model or a module. Inputs that are not given are random."""

from __future__ import annotations

import statistics
import time
from argparse import ArgumentParser, Namespace
from pathlib import Path

import numpy as np

from tilefit.cli.calling import add_call_flags, conclude, prepare, with_random_inputs
from tilefit.cli.profile import Figures, figures_of, print_profile
from tilefit.errors import Error
from tilefit.files.atomic import write_atomically
from tilefit.files.ledger import will_write
from tilefit.runtime.cpu.module import CpuModule

_SECONDS = 1.0
_FEWEST_RUNS = 3
_MOST_PROFILED_RUNS = 1000


def configure(parser: ArgumentParser) -> None:
    add_call_flags(parser)
    parser.add_argument("--profile", action="store_true", help="time each kernel of a CPU module")
    parser.add_argument(
        "--html", type=Path, metavar="FILE", help="write the page of `inspect`, with the profile"
    )


def _summary(times: list[float]) -> str:
    spread = f"min {min(times):.4g}, max {max(times):.4g}, {len(times)} runs"
    return f"median {statistics.median(times):.4g} ms ({spread})"


def execute(options: Namespace) -> int:
    will_write(options.html)
    call = prepare(options)
    module = call.module if isinstance(call.module, CpuModule) else None
    if options.profile and module is None:
        raise Error("--profile is for CPU modules; without it, a GPU's kernels are timed together")
    inputs = with_random_inputs(call.signature, call.inputs)
    results = call.run(inputs)  # pages in the weights and starts the threads
    times: list[float] = []
    clock = [call.module.device_seconds]
    deadline = time.perf_counter() + _SECONDS
    while len(times) < _FEWEST_RUNS or time.perf_counter() < deadline:
        times.append(call.timed(inputs) * 1e3)
        clock.append(call.module.device_seconds)
    lines = [_summary(times)]
    if readings := [seconds for seconds in clock if seconds is not None]:
        lines.append(f"kernels alone, on the device: {_summary(list(np.diff(readings) * 1e3))}")
    print(*lines, sep="\n")
    figures = Figures((), {})
    if module and (options.profile or options.html):
        profile, calls = module.start_profile(), min(len(times), _MOST_PROFILED_RUNS)
        seconds = sum(call.timed(inputs) for _ in range(calls)) - profile.own_seconds
        figures = figures_of(module.header, profile, calls, seconds, module.threads)
        if options.profile:
            print_profile(module.header, figures)
    if options.html:
        from tilefit.tools.report.page import module_page

        measured = (*lines, *figures.totals)
        page = module_page(call.contents, options.model.name, figures.kernels, measured)
        write_atomically(options.html, [page.encode()])
    return conclude(call, results, options)
