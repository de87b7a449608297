"""Run a model or a module once."""

from __future__ import annotations

import sys
from argparse import ArgumentParser, Namespace

from tilefit.cli.calling import add_call_flags, conclude, prepare
from tilefit.tools.values import format_value
from tilefit.wording import quote


def configure(parser: ArgumentParser) -> None:
    add_call_flags(parser)


def execute(options: Namespace) -> int:
    call = prepare(options)
    results = call.run(call.inputs)
    status = conclude(call, results, options)
    handled = max(len(call.outputs), len(call.expected))
    for port, result in zip(call.signature.outputs[handled:], results[handled:], strict=True):
        print(f"result {quote(port.name)}: {format_value(result)}")
    if options.device == "simulator":
        from tilefit.runtime.simulator.banks import summarize
        from tilefit.runtime.simulator.device import bank_conflicts

        print(summarize(bank_conflicts(call.module)), file=sys.stderr)
    return status
