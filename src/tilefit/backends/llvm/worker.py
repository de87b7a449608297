"""A worker process: LLVM text in, code out. It imports nothing of tilefit.

Its arguments are the module path. Requests and answers are pickles on its standard streams.
"""

import pickle
import sys
from collections.abc import Callable
from functools import cache
from typing import Any

Request = tuple[str, str, str, str, str]  # triple, CPU, features, "object" or "assembly", module

_OPTIONS = (
    "-x86-machine-combiner=false",  # it reorders integer sums until a tile has to spill
    "-nvptx-short-ptr",  # 32 bits address all of shared memory
    "-amdgpu-mfma-vgpr-form",  # sums stay where other instructions can read them
    "-amdgpu-codegenprepare-break-large-phis=false",  # or loops copy accumulators lane by lane
)


def serve(receive: Callable[[], Request], send: Callable[[bytes], None]) -> None:
    """Answers requests until `receive` raises `EOFError`."""
    import llvmlite.binding as llvm

    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    for option in _OPTIONS:
        llvm.set_option("tilefit", option)

    @cache
    def machine(triple: str, cpu: str, features: str) -> Any:
        target = llvm.Target.from_triple(triple)
        return target.create_target_machine(cpu, features, opt=2, reloc="pic", codemodel="small")

    while True:
        try:
            triple, cpu, features, form, text = receive()
        except EOFError:
            return
        chip = machine(triple, cpu, features)
        text = f'target triple = "{triple}"\ntarget datalayout = "{chip.target_data}"\n{text}'
        with llvm.create_context() as context, llvm.parse_assembly(text, context) as module:
            module.verify()
            is_text = form == "assembly"
            code = chip.emit_assembly(module).encode() if is_text else chip.emit_object(module)
        send(code)


def _send(code: bytes) -> None:
    pickle.dump(code, sys.stdout.buffer)
    sys.stdout.buffer.flush()


if __name__ == "__main__":
    sys.path[:] = sys.argv[1:]
    serve(lambda: pickle.load(sys.stdin.buffer), _send)
