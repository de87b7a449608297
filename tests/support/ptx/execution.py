"""Launches a kernel, and decides which of its threads run next."""

import math

import numpy as np

from support.ptx.errors import PtxError
from support.ptx.table import instruction
from support.ptx.threads import WARP, Threads

_BATCH_THREADS = 4096


@instruction(r"bra(?:\.uni)?|ret|exit")
def _jump(threads, *operands):
    """`_run` does these itself."""


@instruction(r"bar(?:\.cta)?\.sync|barrier(?:\.cta)?\.sync\.aligned", among="block")
def _barrier(threads, number):
    """Waiting for the others is all that there is to it."""


def launch(entry, grid, block, dynamic_shared_bytes, arguments, memory):
    grid, block = tuple(grid), tuple(block)
    if math.prod(block) > entry.max_threads or entry.required_block not in (None, block):
        raise PtxError(f"{entry.name} does not take blocks of {block}")
    if [len(x) for x in arguments] != [size for _, size in entry.parameters]:
        raise PtxError(f"the arguments do not match the parameters of {entry.name}")
    named = {name: bytes(x) for (name, _), x in zip(entry.parameters, arguments, strict=True)}
    addresses = {}
    for name, variable in entry.variables.items():
        if variable.space in ("global", "const"):
            addresses[name] = memory.allocate(variable.size)
            content = (variable.content or b"").ljust(variable.size, b"\0")
            memory.view(addresses[name], variable.size)[:] = np.frombuffer(content, np.uint8)
    count, batch = math.prod(grid), max(_BATCH_THREADS // math.prod(block), 1)
    try:
        for first in range(0, count, batch):
            blocks = np.arange(first, min(first + batch, count))
            state = entry, blocks, grid, block, dynamic_shared_bytes, named, memory, addresses
            with np.errstate(all="ignore"):
                _run(Threads(*state))
    finally:
        for address in addresses.values():
            memory.free(address)


def _run(threads):
    """The threads that are furthest behind go first, so that those that parted meet again."""
    entry = threads.entry
    joins = set(entry.labels.values())
    ready, waiting = {0: threads.live}, {}

    def queue(places, place, mask):
        if mask.any():
            places[place] = places[place] | mask if place in places else mask

    while ready:
        place = min(ready)
        mask = ready.pop(place)
        mask = threads.live if (mask == threads.live).all() else mask
        while True:
            if place == len(entry.instructions):
                raise PtxError(f"{entry.name} ends without ret")
            current = entry.instructions[place]
            active = mask
            if current.guard and not (guard := threads.get(current.guard, "pred")).all():
                active = mask & guard
            if current.name in ("ret", "exit"):
                queue(ready, place + 1, mask & ~active)
                threads.live = threads.live & ~active
                while waiting:  # nobody waits for a thread that has left
                    queue(ready, *waiting.popitem())
                break
            if current.name in ("bra", "bra.uni"):
                queue(ready, entry.labels[current.operands[0]], active)
                queue(ready, place + 1, mask & ~active)
                break
            if current.among and active is not threads.live:
                queue(ready, place + 1, mask & ~active)
                arrived = active | waiting.pop(place, False)
                size = WARP if current.among == "warp" else threads.block_size
                is_whole = (arrived | ~threads.live).reshape(-1, size).all(axis=1).repeat(size)
                queue(waiting, place, arrived & ~is_whole)
                mask = active = arrived & is_whole
                if not mask.any():
                    break
            threads.active = active
            try:
                current.run(threads, *current.operands)
            except PtxError as error:
                raise PtxError(f"{entry.name}: `{current.text}`: {error}") from None
            place += 1
            if place in joins or place in ready:
                queue(ready, place, mask)
                break
    if waiting:
        stuck = entry.instructions[min(waiting)]
        raise PtxError(f"{entry.name}: `{stuck.text}`: only part of a {stuck.among} gets here")
