"""Generates the code for each LLVM module once in a test run, and reads each object file once.

Every CPU module has the same thread pool, and many have the same entry points and kernels. For a
small model these cost more than all the rest. Both steps depend on their arguments alone.
"""

from concurrent.futures import Future
from functools import lru_cache
from hashlib import blake2b

import pytest

from tilefit.backends.llvm import workers
from tilefit.compiler import cpu


def _remembering(assemble):
    known = {}

    def remembering(*arguments, **named):
        key = blake2b(repr((arguments, named)).encode()).digest()
        if key in known:
            future = Future()
            future.set_result(known[key])
            return future

        def keep(future):
            if not future.cancelled() and not future.exception():
                known[key] = future.result()

        future = assemble(*arguments, **named)
        future.add_done_callback(keep)
        return future

    return remembering


@pytest.fixture(scope="session", autouse=True)
def _reuse_generated_code():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(workers, "assemble", _remembering(workers.assemble))
        patch.setattr(cpu, "read_object", lru_cache(4096)(cpu.read_object))
        yield
