"""Find the regressions and fixes between two results of a suite."""

from __future__ import annotations

from argparse import ArgumentParser, Namespace


def configure(parser: ArgumentParser) -> None:
    pass


def execute(options: Namespace) -> int:
    raise NotImplementedError
