"""Compiles a kernel, reads its binary back, and takes the next plan until it fits."""

from __future__ import annotations

from functools import partial

from tilefit.backends.cpu.codegen import assemble, kernel_module
from tilefit.backends.cpu.objects import ObjectFile, read_object
from tilefit.compiler.observer import Observer
from tilefit.errors import Error
from tilefit.ir.printer import format_kernel
from tilefit.ir.verifier import verify_kernel
from tilefit.schedule.nest import Nest
from tilefit.schedule.planner import plans
from tilefit.targets.cpu import CpuTarget


class OverLimitError(Error):
    """Even a function's plainest plan is over the limit."""

    @staticmethod
    def of(name: str, frame: int, target: CpuTarget) -> OverLimitError:
        need = f"{name} needs {frame} bytes of stack at the least"
        remedy = f"raise it with --limit stack={max(frame, 2048)}"
        return OverLimitError(f"{need}, and the limit is {target.stack_limit}; {remedy}")


class KernelJob:
    """Starts on the best plan at once, so that LLVM works while the next kernels are scheduled."""

    def __init__(self, name: str, nest: Nest, target: CpuTarget, observer: Observer) -> None:
        self._name, self._target, self._observer = name, target, observer
        self._plans = plans(nest, target)
        self._start_next()

    def _start_next(self) -> bool:
        plan = next(self._plans, None)
        if plan is None:
            return False
        self.kernel = plan.kernel(self._name)
        self._observer.dump(f"kernels/{self._name}.txt", partial(format_kernel, self.kernel))
        verify_kernel(self.kernel)
        module = kernel_module(self.kernel, self._target)
        self._observer.dump(f"kernels/{self._name}.ll", lambda: module)
        self._code = assemble(module, self._target)
        return True

    def finish(self) -> ObjectFile:
        """The code of `self.kernel`, which is then final."""
        while True:
            binary = read_object(self._code.result())
            frame = binary.frames[self._name]
            if frame <= self._target.stack_limit:
                return binary
            if not self._start_next():
                raise OverLimitError.of(f"kernel {self._name}", frame, self._target)


class KernelJobs:
    """The kernels of a module. Equal nests share one."""

    def __init__(self, target: CpuTarget, observer: Observer) -> None:
        self._target, self._observer = target, observer
        self._jobs: dict[Nest, KernelJob] = {}

    def job(self, nest: Nest) -> KernelJob:
        if nest not in self._jobs:
            name = f"{nest.family}_{len(self._jobs)}"
            self._jobs[nest] = KernelJob(name, nest, self._target, self._observer)
        return self._jobs[nest]

    def finish(self, observer: Observer) -> dict[str, ObjectFile]:
        objects = {}
        for number, job in enumerate(self._jobs.values()):
            observer.progress("Generating code", number / len(self._jobs))
            objects[job.kernel.name] = job.finish()
        return objects
