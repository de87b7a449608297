"""Run a model or a module once."""

from __future__ import annotations

import sys
from argparse import ArgumentParser, Namespace

from tilefit.cli.calling import ResultHandler, add_call_flags, call_of, load
from tilefit.tools.values import format_value
from tilefit.wording import quote


def configure(parser: ArgumentParser) -> None:
    add_call_flags(parser)


def execute(options: Namespace) -> int:
    _, module = load(options)
    call = call_of(module, options)
    handler = ResultHandler(options, call.signature.outputs)
    results = call.run()
    status, handled = handler.conclude(results), handler.handled
    for port, result in zip(call.signature.outputs[handled:], results[handled:], strict=True):
        print(f"result {quote(port.name)}: {format_value(result)}")
    if options.device == "simulator":
        from tilefit.runtime.simulator.banks import summarize
        from tilefit.runtime.simulator.device import bank_conflicts

        print(summarize(bank_conflicts(module)), file=sys.stderr)
    return status
