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
from tilefit.tools.tune.judging import FEWEST_SAMPLES, contest, same_results
from tilefit.tools.tune.lab import Lab, Runner
from tilefit.tools.tune.workload import Subject
from tilefit.wording import reason

if TYPE_CHECKING:
    from tilefit.runtime.cpu.module import CpuModule
    from tilefit.runtime.gpu.module import GpuModule

_MOST_RIVALS = 48
_SURVEY_SAMPLES = 3


class Win(NamedTuple):
    plan: Plan[Any]
    module: CpuModule | GpuModule
    seconds: float
    seconds_before: float


@dataclass
class Standing:
    """How one kernel's search stands."""

    subject: Subject
    planner: Planner
    number: int  # of its graph in the module of first plans
    seconds: float  # of a launch, with the plan that it came with
    call_seconds: float  # the same by the wall clock, with all that a call takes
    tried: int = 0
    win: Win | None = None
    is_done: bool = False

    @property
    def name(self) -> str:
        return self.subject.job.kernel.name

    @property
    def weight(self) -> float:
        return self.seconds * self.subject.launches

    @property
    def first_plan(self) -> Plan[Any]:
        plan: Plan[Any] = self.subject.job.chooser.current.plan
        return plan

    @cached_property
    def rivals(self) -> deque[Candidate[Any]]:
        """Those that are still to be tried."""
        listed = distinct(self.planner.tuning_candidates(self.subject.nest))
        others = [x for x in listed if x.plan.key != self.first_plan.key and not x.excess]
        return deque(others[:_MOST_RIVALS])

    def entry(self) -> TunedKernel:
        plan, _, after, before = self.win or (self.first_plan, None, self.seconds, self.seconds)
        figures = {"seconds": float(f"{after:.4g}"), "seconds_before": float(f"{before:.4g}")}
        figures |= {"launches": self.subject.launches, "rivals": self.tried}
        return TunedKernel(self.subject.digest, self.name, plan.key, figures)


class Search:
    def __init__(self, lab: Lab, progress: Callable[[str], None]) -> None:
        self._lab, self._progress = lab, progress
        self.standings: list[Standing] = []  # the longest first
        self.is_complete = False
        self._planner = planner_for(lab.target, lab.chip)

    def run(self, subjects: list[Subject]) -> None:
        if subjects:
            self._survey(subjects)
        deadline = self._lab.deadline
        while waiting := [each for each in self.standings if self._is_open(each)]:
            for position, standing in enumerate(waiting):
                rest = sum(each.weight for each in waiting[position:])
                if self._is_open(standing):
                    self._turn(standing, deadline.left * (1 - standing.weight / rest))
        self.is_complete = all(each.is_done or not each.weight for each in self.standings)

    def _is_open(self, standing: Standing) -> bool:
        """Whether there is a rival left, and the time to confirm that it wins."""
        has_time = self._lab.deadline.left > FEWEST_SAMPLES * standing.call_seconds
        return has_time and standing.weight > 0 and not standing.is_done

    def _survey(self, subjects: list[Subject]) -> None:
        plans = {x.nest: x.job.chooser.current for x in subjects if x.nest == x.job.nest}
        self._first_plans = self._lab.load([each.graph for each in subjects], plans)
        for number, subject in enumerate(subjects):
            self._progress("Timing kernels")
            runner = self._runner(self._first_plans, number, subject, subject.operands())
            runner.results()
            seconds = min(runner.sample() for _ in range(_SURVEY_SAMPLES))
            standing = Standing(subject, self._planner, number, seconds, runner.call_seconds)
            self.standings = sorted([*self.standings, standing], key=lambda each: -each.weight)

    def _runner(
        self, module: CpuModule | GpuModule, number: int, subject: Subject, operands: list[Any]
    ) -> Runner:
        return Runner(module, number, operands, subject.symbols, self._lab.deadline)

    def _turn(self, standing: Standing, until_left: float) -> None:
        """Tries one rival at the least."""
        subject, standing.is_done = standing.subject, not standing.rivals
        if standing.is_done:
            return
        first = self._runner(self._first_plans, standing.number, subject, subject.operands())
        expected, holders = first.results(), [first]
        if standing.win:
            holders.append(self._runner(standing.win.module, 0, subject, first.operands))
        while self._is_open(standing):
            self._progress(f"Tuning {standing.name}")
            candidate, standing.is_done = standing.rivals.popleft(), not standing.rivals
            if module := self._load(standing, candidate):
                rival = self._runner(module, 0, subject, first.operands)
                dtypes = [node.result.dtype for node in subject.nodes]
                if all(map(same_results, rival.results(), expected, dtypes)):
                    if times := contest(rival.sample, [each.sample for each in holders]):
                        standing.win, holders = Win(candidate.plan, module, *times), [first, rival]
                    standing.tried += 1
                    standing.seconds = min(standing.seconds, first.least_seconds)
                elif all(x.is_float for x in dtypes):  # rounded floats may differ by one
                    _warn(standing, candidate, "its results differ")
            if self._lab.deadline.left <= until_left:
                return

    def _load(self, standing: Standing, rival: Candidate[Any]) -> CpuModule | GpuModule | None:
        subject = standing.subject
        try:
            module = self._lab.load([subject.graph], {subject.nest: rival})
        except InternalError as fault:
            _warn(standing, rival, f"of a fault in tilefit: {reason(fault)}")
            return None
        except Error:  # the target allows it, and this device does not
            return None
        # Its binary may have been over a limit.
        return module if any(kernel.tuned for kernel in module.header.kernels) else None


def _warn(standing: Standing, rival: Candidate[Any], cause: str) -> None:
    warn(f"{standing.name} will not use '{rival.plan.label}', because {cause}")
