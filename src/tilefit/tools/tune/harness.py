"""Compiles graphs with the plans that it is told, and times them on the device."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np

from tilefit.artifact import abi
from tilefit.artifact.contents import Contents
from tilefit.compiler.build import BuildOptions
from tilefit.compiler.driver import compiling
from tilefit.compiler.observer import Observer
from tilefit.compiler.pipeline import compile_optimized
from tilefit.errors import Error
from tilefit.ir.dtypes import Array
from tilefit.ir.graph import Graph
from tilefit.ir.index import Symbol
from tilefit.runtime import devices, host
from tilefit.runtime.cpu.module import CpuModule
from tilefit.runtime.loading import open_module
from tilefit.runtime.parameters import Parameters
from tilefit.schedule.nest import Nest
from tilefit.schedule.plan import Candidate
from tilefit.system.limits import cpu_allowance
from tilefit.targets import Target
from tilefit.targets.cpu import CpuTarget
from tilefit.tools.timing import sample_for, time_on_device
from tilefit.tools.tune.deadline import Deadline

if TYPE_CHECKING:
    from tilefit.runtime.gpu.module import GpuModule

Symbols = dict[Symbol, int]

_SAMPLE_SECONDS = 0.003
_MOST_CALLS = 15  # in a sample


@dataclass(frozen=True)
class Harness:
    target: Target
    chip: Target
    device: str | None
    threads: int | None
    deadline: Deadline
    parameters: Parameters | None = None

    def conditions(self) -> dict[str, object]:
        """What the measurements hold for. It refuses a target that cannot run here."""
        target, problem = self.target, "tuning measures on the real device, and"
        if isinstance(target, CpuTarget):
            if not host.runs(target):
                raise Error(f"{problem} this CPU cannot run {target.name}")
            threads = min(self.threads or cpu_allowance(), abi.MOST_THREADS)
            return {"device": "cpu", "threads": threads, "limits": {"stack": target.stack_limit}}
        try:
            device = devices.open_device(self.device or target.backend)
        except Error as error:
            raise Error(f"{problem} there is none here for {target.name}\n  {error}") from None
        return {"device": device.name, "limits": target.limits}

    def load(
        self, graphs: list[Graph], plans: Mapping[Nest, Candidate[Any]]
    ) -> CpuModule | GpuModule:
        options = BuildOptions(self.chip, plans.get, explains=False)
        observer = Observer(lambda step, fraction: self.deadline.check())
        with compiling():
            contents = compile_optimized(graphs, self.target, options, observer)
        return self.open(contents)

    def open(self, contents: Contents) -> CpuModule | GpuModule:
        return open_module(contents, self.device, self.threads, parameters=self.parameters)


class Runner:
    """One graph of a module on given operands. Its last launch is the kernel of interest."""

    def __init__(
        self,
        module: CpuModule | GpuModule,
        number: int,
        operands: Sequence[Any],
        symbols: Symbols,
        deadline: Deadline,
    ) -> None:
        self._module, self._number, self._deadline = module, number, deadline
        self._symbols, self._graph = symbols, module.graph(number)
        self.operands = list(
            operands if isinstance(module, CpuModule) else map(module.keep, operands)
        )
        self.call_seconds = 0.0  # of the last call, by the wall clock
        self.least_seconds = math.inf  # of all samples

    def _call(self) -> Any:
        self._deadline.check(self.call_seconds)
        return self._graph(self.operands, self._symbols)

    def results(self) -> list[Array]:
        """The first call also pages in the code and weights, so it is not timed."""
        return list(map(np.asarray, self._call()))

    def _seconds(self) -> float:
        module = self._module
        profile = module.start_profile() if isinstance(module, CpuModule) else None
        self.call_seconds, on_device = time_on_device(module, self._call)
        if profile is not None:
            uses, work = profile.kernels(), module.header.entries[self._number].work
            return float(next(uses[x.kernel] for x in reversed(work) if x.kernel in uses).seconds)
        return on_device or self.call_seconds

    def sample(self) -> float:
        """The seconds of one launch, by the clock nearest to it. Noise only ever adds to them."""
        times = sample_for(_SAMPLE_SECONDS, self._seconds, most=_MOST_CALLS)
        self.least_seconds = min(self.least_seconds, *times)
        return min(times)
