"""Measure the plans that fit, and write the fastest to a tuning file."""

from __future__ import annotations

import os
from argparse import ArgumentParser, Namespace
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import TYPE_CHECKING

from tilefit.artifact.file import names_a_module
from tilefit.artifact.tuning import KIND, write_tuning
from tilefit.cli import flags
from tilefit.cli.calling import (
    add_input_flags,
    call_of,
    infer_target,
    with_random_inputs,
)
from tilefit.cli.compiling import add_compiler_flags, request_of
from tilefit.cli.tables import print_table
from tilefit.errors import Error, warn
from tilefit.files.ledger import will_write
from tilefit.ir.dtypes import Array
from tilefit.ir.program import Port
from tilefit.runtime.parameters import Parameters
from tilefit.tools.array_files import will_read_values
from tilefit.tools.faults import reproducing
from tilefit.tools.inputs import require_extents
from tilefit.tools.progress import progress_bar
from tilefit.tools.tune.deadline import Deadline, OutOfTime

if TYPE_CHECKING:
    from tilefit.tools.tune.search import KernelSearch
    from tilefit.tools.tune.tuner import Tuner

_DEFAULT_SECONDS = 60


def configure(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add("model", type=Path, metavar="MODEL", help="an ONNX or MLIR file")
    add("-o", "--output", type=Path, required=True, metavar="FILE", help="for compile --tuning")
    about = f"the limit for the whole command ({_DEFAULT_SECONDS})"
    add("--time", type=flags.seconds, default=_DEFAULT_SECONDS, metavar="SECONDS", help=about)
    add_input_flags(parser)
    add_compiler_flags(parser)


def _check(options: Namespace) -> None:
    """What would fail at the end should fail at once."""
    output = options.output
    if options.device == "simulator":
        raise Error("tuning measures on the real device, and the simulator's times mean nothing")
    if names_a_module(options.model):
        raise Error(f"{options.model}: tuning needs the source model, and this is a module")
    will_write(output, updating=KIND)
    will_read_values(options.input)
    place = output if os.path.exists(output) else output.parent
    if os.path.isdir(output) or not os.path.isdir(output.parent) or not os.access(place, os.W_OK):
        raise Error(f"{output}: cannot write a file there")


def _complete(ports: Sequence[Port], given: list[Array]) -> list[Array]:
    require_extents(ports, given, "tuning")
    return with_random_inputs(ports, given)


def _print_outcome(kernels: list[KernelSearch]) -> None:
    def milliseconds(seconds: float) -> str:
        return f"{seconds * 1e3:.4g}"

    rows: list[tuple[str | int, ...]] = []
    saved = 0.0
    for each in kernels:
        if best := each.best:
            times = map(milliseconds, (best.seconds_before, best.seconds))
            rows.append((each.name, each.workload.launches, each.tried, *times, best.plan.label))
            saved += each.total_seconds * (1 - best.seconds / best.seconds_before)
    if rows:
        columns = "kernel", "launches", "candidates", "ms before", "ms now", "faster plan"
        print_table(columns, rows, columns[3:5])
    tried = [each.tried for each in kernels if each.tried]
    work = f"measured {sum(tried):,} candidate plans for {len(tried)} of {len(kernels)} kernels"
    share = saved / sum(each.total_seconds for each in kernels) if saved else 0
    gain = f"{len(rows)} got faster, which saves {share:.1%} of the kernels' time"
    print(f"{work}; {gain if rows else 'none was faster beyond noise'}")


def _conclude(tuner: Tuner, options: Namespace, *, is_interrupted: bool = False) -> None:
    tuning, kernels = tuner.tuning(), tuner.search.kernels
    # Ctrl-C on a command that was started by mistake should not cost an earlier file.
    if tuning.kernels or not (is_interrupted and options.output.exists()):
        write_tuning(tuning, options.output)
    if kernels:
        _print_outcome(kernels)
    elif tuner.search.is_complete:
        print("these inputs launch no kernel, so there is nothing to tune")
    if not (tuning.kernels or tuner.search.is_complete or is_interrupted):
        problem = f"--time {options.time:g} was too short to measure a candidate plan"
        warn(problem)


def execute(options: Namespace) -> int:
    deadline = Deadline(options.time)
    _check(options)
    infer_target(options)
    from tilefit.tools.tune.tuner import Tuner

    with ExitStack() as bar:
        progress = bar.enter_context(progress_bar())
        request = request_of(options)
        parameters = Parameters.of_flags(options.parameters)
        tuner = Tuner(request, options.device, options.threads, deadline, progress, parameters)

        def conclude() -> None:
            bar.close()
            _conclude(tuner, options)

        try:
            with reproducing(request), suppress(OutOfTime), deadline.enforced(conclude):
                tuner.run(lambda module: call_of(module, options, _complete), options.dump_ir)
        except KeyboardInterrupt:
            bar.close()
            _conclude(tuner, options, is_interrupted=True)
            raise
        conclude()
    return 0
