"""A worker process: LLVM text in, object files out. It imports nothing of tilefit.

Its arguments are the parent's module path. Each message is a 64-bit length and that many bytes.
"""

import struct
import sys
from functools import cache
from typing import Any


def main() -> None:
    sys.path[:] = sys.argv[1:]
    import llvmlite.binding as llvm

    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()

    @cache
    def machine(triple: str, cpu: str) -> Any:
        target = llvm.Target.from_triple(triple)
        return target.create_target_machine(cpu=cpu, opt=2, reloc="pic", codemodel="small")

    source, sink = sys.stdin.buffer, sys.stdout.buffer
    while header := source.read(8):
        triple, cpu, text = source.read(*struct.unpack("<Q", header)).decode().split("\n", 2)
        layout = machine(triple, cpu).target_data
        text = f'target triple = "{triple}"\ntarget datalayout = "{layout}"\n{text}'
        with llvm.create_context() as context, llvm.parse_assembly(text, context) as module:
            module.verify()
            code = machine(triple, cpu).emit_object(module)
        sink.write(struct.pack("<Q", len(code)) + code)
        sink.flush()


if __name__ == "__main__":
    main()
