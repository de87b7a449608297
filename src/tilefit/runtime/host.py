"""The targets that this machine's CPU can run."""

from __future__ import annotations

from dataclasses import replace
from pathlib import Path

from tilefit.errors import Error
from tilefit.system import processor
from tilefit.targets.cpu import TARGETS, CpuTarget


def runs(target: CpuTarget) -> bool:
    return target.architecture == processor.architecture() and processor.features().issuperset(
        target.features
    )


def best_target() -> CpuTarget:
    usable = [target for target in TARGETS.values() if runs(target)]
    if not usable:
        raise Error(f"no target suits this {processor.architecture()} CPU; see `tilefit targets`")
    return usable[-1]


def with_own_caches(target: CpuTarget, root: Path = Path("/")) -> CpuTarget:
    """The target with this machine's caches, as far as the system tells them."""
    sizes = processor.cache_sizes(root)
    return replace(
        target, l2_bytes=sizes.get("2", target.l2_bytes), l3_bytes=sizes.get("3", target.l3_bytes)
    )
