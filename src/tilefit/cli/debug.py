"""Find the first kernel that differs from the reference, or makes a NaN."""

from __future__ import annotations

from argparse import ArgumentParser, Namespace


def configure(parser: ArgumentParser) -> None:
    pass


def execute(options: Namespace) -> int:
    raise NotImplementedError
