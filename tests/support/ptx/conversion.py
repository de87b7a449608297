"""`cvt`."""

import numpy as np

from support.ptx.table import FLOAT, TYPES, instruction

_INTEGER = "[su](?:8|16|32|64)"
_WHOLE = {"rni": np.rint, "rzi": np.trunc, "rmi": np.floor, "rpi": np.ceil}


@instruction(rf"cvt\.(?P<to>{_INTEGER})\.(?P<of>{_INTEGER})")
@instruction(rf"cvt\.rn\.(?P<to>{FLOAT})\.(?P<of>{_INTEGER}|{FLOAT})")
@instruction(r"cvt\.(?P<to>f32|f64)\.(?P<of>f16|bf16|f32)")
def convert(threads, result, source, to, of):
    threads.set(result, threads.get(source, of).astype(TYPES[to]))


@instruction(r"cvt\.rn\.(?P<to>f16|bf16)x2\.f32")
def convert_pair(threads, result, high, low, to):
    high, low = (threads.get(x, "f32").astype(TYPES[to]).view(np.uint16) for x in (high, low))
    threads.set(result, high.astype(np.uint32) << 16 | low)


@instruction(r"cvt\.rna\.tf32\.f32")
def round_to_tf32(threads, result, source):
    """To nearest, with ties away from zero."""
    bits = threads.get(source, "b32")
    is_nan = np.isnan(bits.view(np.float32))
    threads.set(result, np.where(is_nan, np.uint32(0x7FFFE000), (bits + 0x1000) >> 13 << 13))


@instruction(rf"cvt\.(?P<mode>r[nzmp]i)\.(?P<type_>{FLOAT})\.(?P=type_)")
def round_to_whole(threads, result, source, mode, type_):
    threads.set(result, _WHOLE[mode](threads.get(source, type_)))


@instruction(rf"cvt\.(?P<mode>r[nzmp]i)\.(?P<to>{_INTEGER})\.(?P<of>{FLOAT})")
def convert_to_integer(threads, result, source, mode, to, of):
    """It saturates. NaN gives 0, unless a type has 64 bits: then only the top bit is set."""
    dtype, value = TYPES[to], _WHOLE[mode](threads.get(source, of).astype(np.float64))
    limits = np.iinfo(dtype)
    nan = np.array(1 << limits.bits - 1 if "64" in to + of else 0, np.uint64).astype(dtype)
    cases = [np.isnan(value), value <= limits.min, value >= limits.max]
    choices = [nan, dtype.type(limits.min), dtype.type(limits.max)]
    threads.set(result, np.select(cases, choices, value.astype(dtype)))
