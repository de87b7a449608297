"""List the known targets with their limits, and the devices found here."""

from __future__ import annotations

from argparse import ArgumentParser, Namespace

from tilefit.cli.tables import print_table
from tilefit.runtime import host
from tilefit.targets.cpu import KIB, TARGETS


def configure(parser: ArgumentParser) -> None:
    """The command has no flags."""


def execute(options: Namespace) -> int:
    print_table(
        ("target", "stack limit", "vector registers", "planned L2 cache", "runs here"),
        (
            (
                target.name,
                str(target.stack_limit),
                f"{target.vector_registers} of {8 * target.vector_bytes} bits",
                f"{target.l2_bytes // KIB} KiB",
                "yes" if host.runs(target) else "no",
            )
            for target in TARGETS.values()
        ),
    )
    threads, best = host.cpu_allowance(), host.best_target().name
    print(f"\ndevice cpu: {threads} threads; --target cpu means {best}")
    return 0
