"""Run a folder of models over several targets."""

from __future__ import annotations

from argparse import ArgumentParser, Namespace


def configure(parser: ArgumentParser) -> None:
    pass


def execute(options: Namespace) -> int:
    raise NotImplementedError
