"""What the CPU schedules have in common."""

from __future__ import annotations

from dataclasses import dataclass
from typing import ClassVar, TypeAlias

from tilefit.ir.kernel import Kernel
from tilefit.schedule.builder import KernelBuilder
from tilefit.schedule.plan import Candidate, Parameters, Plan


class CpuPlan(Plan[KernelBuilder]):
    def kernel(self, name: str) -> Kernel:
        return self.build(name, KernelBuilder())


@dataclass(frozen=True)
class LanesPlan(CpuPlan):
    """A plan whose only parameter is the width of its vectors."""

    PLAIN_LANES: ClassVar[int] = 2  # lane masks and compressing stores need a vector

    lanes: int

    @property
    def is_fallback(self) -> bool:
        return self.lanes == self.PLAIN_LANES

    def parameters(self) -> Parameters:
        return {"lanes": self.lanes}


CpuCandidate: TypeAlias = Candidate[CpuPlan]
