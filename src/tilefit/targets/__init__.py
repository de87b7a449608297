"""Targets, as data: their limits, caches and instructions."""

from typing import TYPE_CHECKING, TypeAlias

if TYPE_CHECKING:  # a CPU's runtime does not wait for the GPUs' tables
    from tilefit.targets.cpu import CpuTarget
    from tilefit.targets.gpu import GpuTarget

Target: TypeAlias = "CpuTarget | GpuTarget"
