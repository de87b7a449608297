"""Measure the plans that fit, and write the fastest to a tuning file."""

from __future__ import annotations

from argparse import ArgumentParser, Namespace


def configure(parser: ArgumentParser) -> None:
    pass


def execute(options: Namespace) -> int:
    raise NotImplementedError
