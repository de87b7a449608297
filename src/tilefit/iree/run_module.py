"""Run a function of a module once, as iree-run-module does."""

from __future__ import annotations

from tilefit.iree.flags import Given, Syntax
from tilefit.iree.loading import LOADING_FLAGS, Loaded, list_devices
from tilefit.iree.results import RESULT_FLAGS, ResultHandler, will_write_results

SYNTAX = Syntax("run-module", "", (*LOADING_FLAGS, *RESULT_FLAGS))


def execute(given: Given) -> int:
    if list_devices(given):
        return 0
    will_write_results(given.every("output"))
    name, call = Loaded(given).call_of(given)
    handler = ResultHandler(given, call.signature.outputs)
    print(f"EXEC @{name}", flush=True)
    return handler.conclude(call.run())
