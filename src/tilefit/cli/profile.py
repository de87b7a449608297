"""The table of `benchmark --profile`."""

from __future__ import annotations

from tilefit.artifact.contents import Header
from tilefit.cli.summary import plan_text, sources_text
from tilefit.cli.tables import print_table
from tilefit.runtime import host
from tilefit.runtime.profile import Profile
from tilefit.targets.cpu import TARGETS

_NUMBERS = "ms", "share", "launches", "GFLOP/s", "of peak", "bytes", "GB/s"


def print_profile(header: Header, profile: Profile, calls: int, threads: int) -> None:
    """Figures are means over the calls."""
    from tilefit.compiler.peak import peak_flops

    peak = peak_flops(TARGETS.get(header.target) or host.best_target(), threads)
    reports = {kernel.name: kernel for kernel in header.kernels}
    uses = sorted(profile.kernels().items(), key=lambda item: -item[1].seconds)
    whole = sum(use.seconds for _, use in uses)
    rows = []
    for name, use in uses:
        seconds = max(use.seconds, 1e-9)
        numbers = (
            f"{seconds / calls * 1e3:.3f}",
            f"{seconds / max(whole, seconds):.1%}",
            f"{use.launches / calls:,.0f}",
            f"{use.operations / seconds / 1e9:.1f}",
            f"{use.operations / seconds / peak:.0%}",
            f"{use.bytes // calls:,}",
            f"{use.bytes / seconds / 1e9:.1f}",
        )
        rows.append((name, *numbers, plan_text(reports[name]), sources_text(reports[name])))
    work = sum(use.operations for _, use in uses) / calls / 1e9
    print(f"kernels: {whole / calls * 1e3:.4g} ms and {work:.4g} GFLOP in a mean call")
    print(f"peak: {peak / 1e9:.0f} GFLOP/s on {threads} thread{'s' * (threads > 1)}\n")
    print_table(("kernel", *_NUMBERS, "plan", "first used for"), rows, _NUMBERS)
