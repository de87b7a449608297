"""Targets, as data: their limits, caches and instructions."""

from typing import TypeAlias

from tilefit.targets.cpu import CpuTarget
from tilefit.targets.gpu import GpuTarget

Target: TypeAlias = CpuTarget | GpuTarget
