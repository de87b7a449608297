"""Shares the time out among the kernels. It may be stopped at any point, and loses nothing."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple

from tilefit.artifact.tuning import TunedKernel
from tilefit.errors import Error, InternalError, warn
from tilefit.ir.cached import cached_property
from tilefit.schedule.plan import Candidate, Plan, distinct
from tilefit.schedule.planner import Planner, planner_for
from tilefit.tools.tune.harness import Harness, Runner
from tilefit.tools.tune.selection import FEWEST_SAMPLES, race, same_results
from tilefit.tools.tune.workload import Workload
from tilefit.wording import reason

if TYPE_CHECKING:
    from tilefit.runtime.cpu.module import CpuModule
    from tilefit.runtime.gpu.module import GpuModule

_MOST_CANDIDATES = 48
_BASELINE_SAMPLES = 3


class Improvement(NamedTuple):
    plan: Plan[Any]
    module: CpuModule | GpuModule
    seconds: float
    seconds_before: float


@dataclass
class KernelSearch:
    """The state of the search for one kernel."""

    workload: Workload
    planner: Planner
    number: int  # of its graph in the module of baseline plans
    seconds: float  # of a launch, with the baseline plan
    call_seconds: float  # the same by the wall clock, with all that a call takes
    tried: int = 0
    best: Improvement | None = None
    is_done: bool = False

    @property
    def name(self) -> str:
        return self.workload.job.kernel.name

    @property
    def total_seconds(self) -> float:
        return self.seconds * self.workload.launches

    @property
    def baseline_plan(self) -> Plan[Any]:
        plan: Plan[Any] = self.workload.job.chooser.current.plan
        return plan

    @cached_property
    def candidates(self) -> deque[Candidate[Any]]:
        """Those that are still to be tried."""
        listed = distinct(self.planner.tuning_candidates(self.workload.nest))
        others = [x for x in listed if x.plan.key != self.baseline_plan.key and not x.excess]
        return deque(others[:_MOST_CANDIDATES])

    def entry(self) -> TunedKernel:
        best = self.best
        after, before = (best.seconds, best.seconds_before) if best else (self.seconds,) * 2
        measured = {
            "seconds": float(f"{after:.4g}"),
            "seconds_before": float(f"{before:.4g}"),
            "launches": self.workload.launches,
            "rivals": self.tried,  # the file's word for candidates
        }
        plan = best.plan if best else self.baseline_plan
        return TunedKernel(self.workload.digest, self.name, plan.key, measured)


class Search:
    def __init__(self, harness: Harness, progress: Callable[[str], None]) -> None:
        self._harness, self._progress = harness, progress
        self.kernels: list[KernelSearch] = []  # the longest first
        self.is_complete = False
        self._planner = planner_for(harness.target, harness.chip)

    def run(self, workloads: list[Workload]) -> None:
        if workloads:
            self._time_baselines(workloads)
        deadline = self._harness.deadline
        while waiting := [each for each in self.kernels if self._is_open(each)]:
            for position, kernel in enumerate(waiting):
                rest = sum(each.total_seconds for each in waiting[position:])
                if self._is_open(kernel):
                    self._search(kernel, deadline.left * (1 - kernel.total_seconds / rest))
        self.is_complete = all(each.is_done or not each.total_seconds for each in self.kernels)

    def _is_open(self, kernel: KernelSearch) -> bool:
        """Whether there is a candidate left, and the time to confirm that it wins."""
        has_time = self._harness.deadline.left > FEWEST_SAMPLES * kernel.call_seconds
        return has_time and kernel.total_seconds > 0 and not kernel.is_done

    def _time_baselines(self, workloads: list[Workload]) -> None:
        plans = {x.nest: x.job.chooser.current for x in workloads if x.nest == x.job.nest}
        self._baselines = self._harness.load([each.graph for each in workloads], plans)
        for number, workload in enumerate(workloads):
            self._progress("Timing kernels")
            runner = self._runner(self._baselines, number, workload, workload.operands())
            runner.results()
            seconds = min(runner.sample() for _ in range(_BASELINE_SAMPLES))
            kernel = KernelSearch(workload, self._planner, number, seconds, runner.call_seconds)
            self.kernels = sorted([*self.kernels, kernel], key=lambda each: -each.total_seconds)

    def _runner(
        self, module: CpuModule | GpuModule, number: int, workload: Workload, operands: list[Any]
    ) -> Runner:
        return Runner(module, number, operands, workload.symbols, self._harness.deadline)

    def _search(self, kernel: KernelSearch, until_left: float) -> None:
        """Until so many seconds are left, but for one candidate at the least."""
        if not kernel.candidates:
            kernel.is_done = True
            return
        workload = kernel.workload
        baseline = self._runner(self._baselines, kernel.number, workload, workload.operands())
        expected, incumbents = baseline.results(), [baseline]
        dtypes = [node.result.dtype for node in workload.nodes]
        if kernel.best:
            incumbents.append(self._runner(kernel.best.module, 0, workload, baseline.operands))
        while self._is_open(kernel):
            self._progress(f"Tuning {kernel.name}")
            candidate = kernel.candidates.popleft()
            kernel.is_done = not kernel.candidates
            if module := self._load(kernel, candidate):
                runner = self._runner(module, 0, workload, baseline.operands)
                if all(map(same_results, runner.results(), expected, dtypes)):
                    if times := race(runner.sample, [each.sample for each in incumbents]):
                        kernel.best = Improvement(candidate.plan, module, *times)
                        incumbents = [baseline, runner]
                    kernel.tried += 1
                    kernel.seconds = min(kernel.seconds, baseline.least_seconds)
                elif all(x.is_float for x in dtypes):  # rounded floats may differ by one
                    _warn(kernel, candidate, "its results differ")
            if self._harness.deadline.left <= until_left:
                return

    def _load(
        self, kernel: KernelSearch, candidate: Candidate[Any]
    ) -> CpuModule | GpuModule | None:
        workload = kernel.workload
        try:
            module = self._harness.load([workload.graph], {workload.nest: candidate})
        except InternalError as fault:
            _warn(kernel, candidate, f"of a fault in tilefit: {reason(fault)}")
            return None
        except Error:  # the target allows it, and this device does not
            return None
        # Its binary may have been over a limit.
        return module if any(kernel.tuned for kernel in module.header.kernels) else None


def _warn(kernel: KernelSearch, candidate: Candidate[Any], cause: str) -> None:
    warn(f"{kernel.name} will not use '{candidate.plan.label}', because {cause}")
