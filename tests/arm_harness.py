"""Runs an aarch64 module under qemu-user, inside a bare executable with two threads."""

import struct
import subprocess
from functools import partial

import numpy as np
from support import tool

from tilefit.runtime import abi
from tilefit.runtime.abi import Pool, Slot
from tilefit.runtime.control import run_function
from tilefit.runtime.sizes import resolve_sizes

BASE, PAGE = 0x400000, 4096
CLONE, WRITE, EXIT_GROUP = 220, 64, 94
THREAD_FLAGS = 0x50F00
SVC, CALL_X9, RETURN = 0xD4000001, 0xD63F0120, 0xD65F03C0


def move(register, value):
    return [0xD2800000 | (value & 0xFFFF) << 5 | register, 0xF2A00000 | value >> 16 << 5 | register]


def system_call(number, *arguments):
    moves = [word for register, value in enumerate(arguments) for word in move(register, value)]
    return [*moves, *move(8, number), SVC]


def call(function, argument):
    return [*move(0, argument), *move(9, function), CALL_X9]


def run_on_arm(module, inputs, folder):
    contents = module._contents
    return run_function(
        contents.header.functions[0].body, inputs, partial(run_graph, contents, folder)
    )


def run_graph(contents, folder, number, inputs, symbols):
    memory = bytearray(2 * PAGE)
    header, entry = contents.header, contents.header.entries[number]
    extents = [symbols[symbol] for symbol in entry.symbols]
    sizes = resolve_sizes(entry, extents)

    def place(data):
        address = BASE + len(memory)
        memory.extend(bytes(data) + bytes(PAGE - len(data) % PAGE))
        return address

    image, do_nothing = place(contents.image), place(struct.pack("<I", RETURN))
    words = np.zeros(Pool.SLOTS + 2 * Slot.WORDS, np.uint64)
    pool, slot = BASE + len(memory), Pool.SLOTS + Slot.WORDS
    words[[Pool.SLEEP, Pool.WAKE, Pool.YIELD]] = do_nothing
    words[[slot + Slot.POOL, slot + Slot.NUMBER]] = pool, 1
    place(words.tobytes())
    results = [
        np.empty(s, p.dtype.numpy) for s, p in zip(sizes.outputs, entry.outputs, strict=True)
    ]
    buffers = [place(array.tobytes()) for array in (*inputs, *results)]
    regions = map(
        place, (contents.weights, bytes(sizes.arena_bytes), bytes(2 * header.scratch_bytes))
    )
    frame = place(
        np.uint64(
            [
                0,
                pool,
                2,
                *regions,
                header.scratch_bytes,
                0,
                *extents,
                *buffers,
                *[0] * (1 + entry.argument_count),
            ]
        ).tobytes()
    )
    stack = place(bytes(1 << 16)) + (1 << 16)

    worker = call(image + header.symbols[abi.WORKER], pool + 8 * slot)
    skip_worker_unless_child = 0xB5000000 | (len(worker) + 1) << 5
    code = [*system_call(CLONE, THREAD_FLAGS, stack), skip_worker_unless_child, *worker]
    code += call(image + header.symbols[abi.entry_name(number)], frame)
    for address, result in zip(buffers[len(inputs) :], results, strict=True):
        code += system_call(WRITE, 1, address, result.nbytes)
    code += system_call(EXIT_GROUP, 0)
    struct.pack_into(f"<{len(code)}I", memory, PAGE, *code)
    elf = (b"\x7fELF\2\1\1", 2, 183, 1, BASE + PAGE, 64, 0, 0, 64, 56, 1, 0, 0, 0)
    struct.pack_into("<16sHHIQQQIHHHHHH", memory, 0, *elf)
    struct.pack_into("<IIQQQQQQ", memory, 64, 1, 7, 0, BASE, BASE, len(memory), len(memory), PAGE)

    program, output = folder / "program", folder / "output"
    program.write_bytes(memory)
    program.chmod(0o755)
    with output.open("wb") as sink:
        subprocess.run([tool("qemu-aarch64"), program], stdout=sink, check=True, timeout=300)
    with output.open("rb") as source:
        return [np.fromfile(source, r.dtype, r.size).reshape(r.shape) for r in results]
