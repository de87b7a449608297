"""A kernel as an LLVM function: `void kernel(arguments, first_task, end_task, scratch)`.

The arguments are 64-bit words: the call's frame, each buffer's address, then each symbol's value.
"""

from __future__ import annotations

from tilefit.artifact.abi import Frame
from tilefit.backends.cpu.polling import Polling
from tilefit.backends.llvm.text import Value, in_memory, integer, literal, mangled, type_of
from tilefit.ir import kernel as k
from tilefit.ir.dtypes import BOOL, I32
from tilefit.ir.index import Index, Symbol, split_constant
from tilefit.ir.scalar import Dynamic, Scalar
from tilefit.ir.term import find
from tilefit.targets.cpu import CpuTarget

_ARGUMENTS, _SCRATCH = Value("ptr", "%arguments"), Value("ptr", "%scratch")
_HIDDEN_ZERO = 'call i32 asm "", "=r,0"(i32 0)'


def kernel_function(kernel: k.Kernel, target: CpuTarget) -> str:
    emitter = _Emitter(kernel, target)
    function = emitter.function
    tasks = k.For(kernel.task, 0, kernel.task.extent, kernel.body)
    emitter.loop(tasks, Value("i64", "%first"), Value("i64", "%end"))
    function.line("ret void")
    header = f"void @{kernel.name}(ptr %arguments, i64 %first, i64 %end, ptr %scratch)"
    return "\n".join([*function.globals, function.definition(header)])


class _Emitter(Polling):
    hides_outer_loops = True

    def __init__(self, kernel: k.Kernel, target: CpuTarget) -> None:
        super().__init__(kernel, target)
        self.words = {x: n for n, x in enumerate((*kernel.parameters, *kernel.symbols), 1)}
        self.pointers = {
            buffer: self.function.offset(_SCRATCH, "i8", integer(offset))
            for buffer, offset in kernel.scratch_offsets.items()
        }

    def argument(self, of: k.Buffer | Symbol, type_: str) -> Value:
        word = f"getelementptr i64, {_ARGUMENTS}, i64 {self.words[of]}"
        place = self.function.pure("ptr", word, _ARGUMENTS)
        return self.function.pure(type_, f"load {type_}, {place}", place)

    def symbol(self, symbol: Symbol) -> Value:
        return self.argument(symbol, "i64")

    def _scalar(self, scalar: Scalar) -> Value:
        if not isinstance(scalar, k.ThreadCount):
            return super()._scalar(scalar)
        return self.function.word(self.function.word(_ARGUMENTS, 0, "ptr"), Frame.THREADS, "i64")

    def address(self, buffer: k.Buffer, index: Index) -> Value:
        pointer = self.pointers.get(buffer) or self.argument(buffer, "ptr")
        function, element = self.function, type_of(in_memory(buffer.dtype))
        # The accesses of a tile differ only by constants.
        varying, constant = split_constant(index)
        key, found = (pointer, element, varying), function.region.pointers
        if key not in found or find(Dynamic, varying):
            *outer, inner = self.parts(varying) or [self.integer(0)]
            for part in outer:
                pointer = function.offset(pointer, element, part)
            if inner.depth > pointer.depth > 0:  # or LLVM would try each way to regroup its terms
                pointer = function.pure("ptr", f"freeze {pointer}", pointer)
            pointer = function.offset(pointer, element, inner)
            found[key] = pointer
        return function.offset(found[key], element, self.integer(constant))

    def lane_mask(self, mask: Scalar) -> Value:
        """A mask for memory, either wholly constant or with no lane that LLVM can foresee.

        Where LLVM 22 finds half of a computed mask to be false, it may load that half unmasked.
        """
        function, value = self.function, self.scalar(mask)
        if value.ref[0] != "%":
            return value
        zero = function.recall(_HIDDEN_ZERO) or function.emit("i32", _HIDDEN_ZERO, depth=0)
        function.regions[0].known[_HIDDEN_ZERO] = zero
        zeros = self.splat(zero, mask.lanes)
        never = function.binary("icmp slt", zeros, literal(0, I32, mask.lanes), value.type)
        return function.binary("xor", value, never)

    def read(self, read: k.Read) -> Value:
        function, dtype = self.function, in_memory(read.dtype)
        type_, pointer = type_of(dtype, read.width), self.address(read.buffer, read.address)
        if read.mask is not None and read.mask.lanes > 1:
            name = f"llvm.masked.load.{mangled(dtype, read.width)}.p0"
            mask, zeros = self.lane_mask(read.mask), literal(0, dtype, read.width)
            instruction = function.call_text(type_, name, pointer, mask, zeros)
        else:
            if read.mask is not None:
                function.globals["@zeros = private constant [128 x i8] zeroinitializer"] = None
                pointer = function.select(self.scalar(read.mask), pointer, Value("ptr", "@zeros"))
            instruction = f"load {type_}, {pointer}, align 1"
        value = (function.pure if read.buffer in self.unchanging else function.emit)(
            type_, instruction
        )
        if read.dtype is BOOL:
            zeros = literal(0, dtype, read.width)
            return function.binary("icmp ne", value, zeros, type_of(BOOL, read.width))
        return value

    def write(self, write: k.Write) -> None:
        function, place = self.function, write.place
        dtype, value = in_memory(place.dtype), self.scalar(write.value, place.width)
        if place.dtype is BOOL:
            value = function.convert("zext", value, type_of(dtype, place.width))
        pointer = self.address(place.buffer, place.address)
        if place.mask is None:
            function.line(f"store {value}, {pointer}, align 1")
        elif place.mask is k.LanesBelow(1, place.width):
            # LLVM 22 would store this lane as wide as it was before a truncation.
            function.line(f"store {self.extract(value, 0)}, {pointer}, align 1")
        else:
            name = f"llvm.masked.store.{mangled(dtype, place.width)}.p0"
            function.line(
                function.call_text("void", name, value, pointer, self.lane_mask(place.mask))
            )

    def statement(self, statement: k.Statement) -> None:
        function = self.function
        match statement:
            case k.Assign(register, value):
                self.bound[register] = self.scalar(value, register.lanes)
            case k.Write():
                self.write(statement)
            case k.View(view, source, offset, condition, otherwise):
                pointer = self.address(source, offset)
                if condition is not None and otherwise is not None:
                    pointer = function.select(
                        self.scalar(condition), pointer, self.pointers[otherwise]
                    )
                # Or LLVM would keep an induction variable for it in each of the loops around.
                self.pointers[view] = function.pure("ptr", f"freeze {pointer}", pointer)
            case k.Prefetch(buffer, address):
                hints = (Value("i32", hint) for hint in "021")  # for reading, into L2, as data
                function.line(
                    function.call_text(
                        "void", "llvm.prefetch.p0", self.address(buffer, address), *hints
                    )
                )
            case k.Fault(message):
                frame = function.word(_ARGUMENTS, 0, "ptr")
                slot = function.offset(frame, "i64", integer(Frame.FAULT))
                function.line(
                    f"store atomic {function.text_constant(message)}, {slot} monotonic, align 8"
                )
            case k.For(_, start, stop):
                self.loop(statement, self.index(start), self.index(stop))
            case k.If():
                self.branch(statement)
