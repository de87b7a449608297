"""An interpreter for the PTX that LLVM emits for our kernels.

It follows NVIDIA's PTX ISA manual, and shares nothing with the compiler that it checks. Threads run
in step wherever they can, so races are for the simulator to find.
"""

from ptx.errors import PtxError
from ptx.execution import launch
from ptx.memory import Memory
from ptx.syntax import Entry, Module, parse

__all__ = ["Entry", "Memory", "Module", "PtxError", "launch", "parse"]
