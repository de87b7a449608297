"""An interpreter for the PTX that LLVM emits for our kernels.

It follows NVIDIA's PTX ISA manual, and shares nothing with the compiler that it checks. Threads run
in step wherever they can, so races are for the simulator to find.
"""

from support.ptx.errors import PtxError
from support.ptx.execution import launch
from support.ptx.memory import Memory
from support.ptx.syntax import Entry, Module, parse

__all__ = ["Entry", "Memory", "Module", "PtxError", "launch", "parse"]
