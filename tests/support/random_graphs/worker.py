"""A process that checks seeds, and may crash or hang on one."""

import faulthandler
import gc
import multiprocessing
from functools import lru_cache
from importlib import import_module

_PATIENCE = 300  # seconds for one seed
_SEEDS_FOR_A_PROCESS = 2000


def _serve(connection, kind):
    from tilefit.backends.llvm import workers
    from tilefit.compiler import cpu

    check = import_module(f"{__package__}.{kind}").check
    faulthandler.enable()
    gc.set_threshold(50_000)  # or a tenth of the time goes to collecting
    # The thread pool is in every CPU module.
    workers.assemble = lru_cache(256)(workers.assemble)
    cpu.read_object = lru_cache(256)(cpu.read_object)
    while (seed := connection.recv()) is not None:
        try:
            connection.send(check(seed))
        except Exception as error:
            connection.send({"fault": f"{type(error).__name__}: {error}"[:400]})


class Worker:
    def __init__(self, kind):
        """`kind` is the module whose `check` it calls."""
        context = multiprocessing.get_context("spawn")
        self.connection, other = context.Pipe()
        self.process, self.left = (
            context.Process(target=_serve, args=[other, kind]),
            _SEEDS_FOR_A_PROCESS,
        )
        self.process.start()
        other.close()

    def check(self, seed):
        self.left -= 1
        self.connection.send(seed)
        try:
            if self.connection.poll(_PATIENCE):
                return self.connection.recv()
            self.process.kill()
        except EOFError:
            pass
        self.process.join()
        self.left = 0
        return {"fault": f"the process ended with status {self.process.exitcode}"}

    def stop(self):
        if self.process.is_alive():
            self.connection.send(None)
        self.process.join()
