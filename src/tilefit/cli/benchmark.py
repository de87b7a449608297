"""Time a model or a module. Inputs that are not given are random."""

from __future__ import annotations

import statistics
from argparse import ArgumentParser, Namespace
from collections.abc import Sequence
from pathlib import Path

from tilefit.cli.calling import ResultHandler, add_call_flags, call_of, load, with_random_inputs
from tilefit.cli.profile import Figures, figures_of, print_profile
from tilefit.errors import Error
from tilefit.files.atomic import write_atomically
from tilefit.files.ledger import will_write
from tilefit.ir.dtypes import Array
from tilefit.ir.program import Port
from tilefit.runtime.cpu.module import CpuModule
from tilefit.tools.inputs import require_extents
from tilefit.tools.timing import sample_for

_SECONDS = 1.0
_FEWEST_RUNS = 3
_MOST_PROFILED_RUNS = 1000


def configure(parser: ArgumentParser) -> None:
    add_call_flags(parser)
    parser.add_argument("--profile", action="store_true", help="time each kernel of a CPU module")
    parser.add_argument(
        "--html", type=Path, metavar="FILE", help="write the page of `inspect`, with the profile"
    )


def _complete(ports: Sequence[Port], given: list[Array]) -> list[Array]:
    require_extents(ports, given, "timing", assume_batch=True)
    return with_random_inputs(ports, given)


def _summary(seconds: Sequence[float]) -> str:
    times = [each * 1e3 for each in seconds]
    spread = f"min {min(times):.4g}, max {max(times):.4g}, {len(times)} runs"
    return f"median {statistics.median(times):.4g} ms ({spread})"


def execute(options: Namespace) -> int:
    will_write(options.html)
    contents, module = load(options)
    if options.profile and not isinstance(module, CpuModule):
        raise Error("--profile is for CPU modules; without it, a GPU's kernels are timed together")
    call = call_of(module, options, _complete)
    handler = ResultHandler(options, call.signature.outputs)
    results = call.run()  # pages in the weights and starts the threads
    times = sample_for(_SECONDS, call.time, fewest=_FEWEST_RUNS)
    lines = [_summary([each.wall for each in times])]
    if on_device := [each.device for each in times if each.device is not None]:
        lines.append(f"kernels alone, on the device: {_summary(on_device)}")
    print(*lines, sep="\n")
    figures = Figures((), {})
    if isinstance(module, CpuModule) and (options.profile or options.html):
        profile, calls = module.start_profile(), min(len(times), _MOST_PROFILED_RUNS)
        seconds = sum(call.time().wall for _ in range(calls)) - profile.own_seconds
        figures = figures_of(module.header, profile, calls, seconds, module.threads)
        if options.profile:
            print_profile(module.header, figures)
    if options.html:
        from tilefit.tools.report.page import module_page

        measured = (*lines, *figures.totals)
        page = module_page(contents, options.model.name, figures.kernels, measured)
        write_atomically(options.html, [page.encode()])
    return handler.conclude(results)
