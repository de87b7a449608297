"""What the CPU schedules have in common."""

from __future__ import annotations

from typing import TypeAlias

from tilefit.ir.kernel import Kernel
from tilefit.schedule.builder import KernelBuilder
from tilefit.schedule.plan import Candidate, Plan


class CpuPlan(Plan[KernelBuilder]):
    def kernel(self, name: str) -> Kernel:
        return self.build(name, KernelBuilder())


CpuCandidate: TypeAlias = Candidate[CpuPlan]
