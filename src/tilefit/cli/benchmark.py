"""Time a model or a module. Inputs that are not given are random."""

from __future__ import annotations

import statistics
import time
from argparse import ArgumentParser, Namespace

import numpy as np

from tilefit import api
from tilefit.cli.calling import add_call_flags, conclude, prepare, with_random_inputs
from tilefit.cli.profile import print_profile
from tilefit.errors import Error

_SECONDS = 1.0
_FEWEST_RUNS = 3
_MOST_PROFILED_RUNS = 1000


def configure(parser: ArgumentParser) -> None:
    add_call_flags(parser)
    parser.add_argument("--profile", action="store_true", help="time each kernel of a CPU module")


def _summary(times: list[float]) -> str:
    spread = f"min {min(times):.4g}, max {max(times):.4g}, {len(times)} runs"
    return f"median {statistics.median(times):.4g} ms ({spread})"


def execute(options: Namespace) -> int:
    call = prepare(options)
    module = api.cpu_module(call.function)
    if options.profile and module is None:
        raise Error("--profile is for CPU modules; without it, a GPU's kernels are timed together")
    inputs = with_random_inputs(call.signature, call.inputs)
    results = call.run(inputs)  # pages in the weights and starts the threads
    times: list[float] = []
    clock = [api.device_seconds(call.function)]
    deadline = time.perf_counter() + _SECONDS
    while len(times) < _FEWEST_RUNS or time.perf_counter() < deadline:
        start = time.perf_counter()
        call.run(inputs)
        times.append((time.perf_counter() - start) * 1e3)
        clock.append(api.device_seconds(call.function))
    print(_summary(times))
    if readings := [seconds for seconds in clock if seconds is not None]:
        print(f"kernels alone, on the device: {_summary(list(np.diff(readings) * 1e3))}")
    if module and options.profile:
        profile, calls = module.start_profile(), min(len(times), _MOST_PROFILED_RUNS)
        for _ in range(calls):
            call.run(inputs)
        print_profile(module.header, profile, calls, module.threads)
    return conclude(call, results, options)
