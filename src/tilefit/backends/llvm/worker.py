"""A worker process: LLVM text in, code out. It imports nothing of tilefit.

Its arguments are the parent's module path. Each message is a 64-bit length and that many bytes.
"""

import struct
import sys
from functools import cache
from typing import Any

_OPTIONS = (
    "-x86-machine-combiner=false",  # it reorders integer sums until a tile has to spill
    "-nvptx-short-ptr",  # 32 bits address all of shared memory
    "-amdgpu-mfma-vgpr-form",  # sums stay where other instructions can read them
    "-amdgpu-codegenprepare-break-large-phis=false",  # or loops copy accumulators lane by lane
)


def main() -> None:
    sys.path[:] = sys.argv[1:]
    import llvmlite.binding as llvm

    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    for option in _OPTIONS:
        llvm.set_option("tilefit", option)

    @cache
    def machine(triple: str, cpu: str, features: str) -> Any:
        target = llvm.Target.from_triple(triple)
        return target.create_target_machine(cpu, features, opt=2, reloc="pic", codemodel="small")

    source, sink = sys.stdin.buffer, sys.stdout.buffer
    while header := source.read(8):
        request = source.read(*struct.unpack("<Q", header)).decode()
        triple, cpu, features, form, text = request.split("\n", 4)
        chip = machine(triple, cpu, features)
        text = f'target triple = "{triple}"\ntarget datalayout = "{chip.target_data}"\n{text}'
        with llvm.create_context() as context, llvm.parse_assembly(text, context) as module:
            module.verify()
            is_text = form == "assembly"
            code = chip.emit_assembly(module).encode() if is_text else chip.emit_object(module)
        sink.write(struct.pack("<Q", len(code)) + code)
        sink.flush()


if __name__ == "__main__":
    main()
