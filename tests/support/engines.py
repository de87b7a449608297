"""One model on every kind of back end that runs here, and in the interpreter."""

from functools import partial

import tilefit
from support.gpu import lavapipe
from support.models import ALL_SCHEDULE_TARGETS, HOST, as_list, compile_for, interpret

ENGINES = ["interpreter", "cpu", "oldest cpu", "vulkan:baseline", "cuda:sm_80", "rocm:gfx942"]


def loaded(source, engine):
    """A function from a list of inputs to a list of results."""
    if engine == "interpreter":
        return partial(interpret, source)
    if engine in ("cpu", "oldest cpu"):  # the latter has no instructions for f16
        oldest = min(ALL_SCHEDULE_TARGETS, key=lambda target: "f16c" in target.features)
        model = tilefit.load(compile_for(source, HOST if engine == "cpu" else oldest))
    else:
        device = lavapipe() if engine.startswith("vulkan") else "simulator"
        model = tilefit.load(tilefit.compile(source, engine), device)
    return lambda inputs: as_list(model(*inputs))
