"""Memory, control flow and cooperation in SPIR-V, on lavapipe."""

import struct
from dataclasses import replace

import numpy as np
import pytest

from support.spirv import BASELINE, LAVAPIPE, binary_of, kernel_of, on_both, run
from tilefit.backends.spirv.codes import Capability, Op
from tilefit.backends.spirv.readback import instructions, listing, read_back
from tilefit.ir import index as ix
from tilefit.ir.dtypes import BOOL, F32, F64, I8, I32, I64, U16
from tilefit.ir.index import Axis, Symbol
from tilefit.ir.kernel import (
    Accumulator,
    Assign,
    Buffer,
    Fault,
    For,
    If,
    Read,
    Register,
    Shuffle,
    Stack,
    Write,
)
from tilefit.ir.scalar import Dynamic, apply, cast, const
from tilefit.ir.workgroup import (
    Barrier,
    Exchange,
    IndexWord,
    MatrixProduct,
    ReadMatrix,
    WriteMatrix,
)

THREAD = Axis("thread", 8)


def at(buffer, address, width=1, mask=None):
    return Read(buffer, address, width, mask)


def values(dtype, count):
    numbers = np.random.default_rng(0).integers(-(2**40), 2**40, count)
    if dtype.is_float:
        return (numbers >> 20).astype(dtype.numpy)
    return numbers > 0 if dtype is BOOL else numbers.astype(dtype.numpy)


def widths(dtype, least=1):
    return [size // dtype.size for size in (1, 2, 4, 8, 16) if size >= max(least, dtype.size)]


def count_of(op, binary):
    return sum(code == op for code, _ in instructions(binary.content))


@on_both
@pytest.mark.parametrize("page", [None, 300, 1 << 20], ids=["whole", "pages", "one page"])
@pytest.mark.parametrize("dtype", [BOOL, I8, U16, F32, I64, F64], ids=str)
def test_masked_copies_of_every_width(dtype, page, target):
    """Vectors change places, every third is masked off at a wild address, and the tail stays."""
    target = replace(target, binding_limit=page or target.binding_limit)
    out, source = (Buffer(name, dtype, None, page is not None) for name in ("out", "source"))
    task, rows = Axis("task", 5), widths(dtype)
    x, before = values(dtype, 40 * rows[-1]), values(dtype, 41 * rows[-1] * len(rows))[::-1]
    number, expected, body = task * 8 + THREAD, before.copy(), []
    for row, width in enumerate(rows):
        wild = (1 - ix.minimum(number % 3, 1)) * 100_000_000
        read = at(source, (39 - number + wild) * width, width, IndexWord(number % 3) > 0)
        start = row * 41 * rows[-1]
        body.append(Write(at(out, start + number * width, width), read))
        moved = x[: 40 * width].reshape(40, width)[::-1].copy()
        moved[::3] = 0
        expected[start : start + moved.size] = moved.ravel()
    result, _ = run(kernel_of(body, [out, source], THREAD, task), target, [before, x], 5)
    np.testing.assert_array_equal(result, expected)


@on_both
@pytest.mark.parametrize("dtype", [I8, U16, F32, I64, F64], ids=str)
def test_shared_memory_at_mixed_widths(dtype, target):
    out, source = Buffer("out", dtype), Buffer("source", dtype)
    mixes = [(a, b) for a in widths(dtype, 4) for b in widths(dtype, 4)]
    size, body, scratch = 128 // dtype.size, [], []
    for n, (writes, reads) in enumerate(mixes):
        shared = Buffer(f"shared{n}", dtype, size)
        scratch.append(shared)
        for start in range(0, size, 8 * writes):
            address = start + THREAD * writes
            body.append(Write(at(shared, address, writes), at(source, address, writes)))
        body.append(Barrier())
        for start in range(0, size, 8 * reads):
            address = start + (7 - THREAD) * reads
            body.append(Write(at(out, n * size + address, reads), at(shared, address, reads)))
    kernel, x = kernel_of(body, [out, source], THREAD, None, scratch), values(dtype, size)
    expected = np.tile(x, len(mixes))
    np.testing.assert_array_equal(run(kernel, target, [expected * 0, x])[0], expected)


def test_a_vector_is_one_access():
    out, source, shared = Buffer("out", I8), Buffer("source", I8), Buffer("shared", I8, 128)
    body = [
        Write(at(shared, THREAD * 16, 16), at(source, THREAD * 16, 16, IndexWord(THREAD) < 5)),
        Write(at(out, THREAD * 16, 16), at(shared, THREAD * 16, 16) + 1),
    ]
    binary = binary_of(kernel_of(body, [out, source], THREAD, None, [shared]), BASELINE)
    empty = binary_of(kernel_of([], [], THREAD), BASELINE)
    extra = {op: count_of(op, binary) - count_of(op, empty) for op in (Op.Load, Op.Store, Op.Label)}
    assert extra == {Op.Load: 2, Op.Store: 2, Op.Label: 0}
    assert listing(binary.content).count("OpStore") == 2


@on_both
def test_indices(target):
    out, table = Buffer("out", I32), Buffer("table", I32)
    n, zero, one = Symbol("n"), Symbol("o"), Symbol("p")
    t, picks = np.arange(8), np.array([3, 1, 4, 1, 5, 0, 2, 6], np.int32)
    cases = {
        (THREAD - 5) // 3: (t - 5) // 3,
        (THREAD - 5) % 3: (t - 5) % 3,
        (THREAD * 3 - 9) // n: (t * 3 - 9) // 4,
        (THREAD * 3 - 9) % n: (t * 3 - 9) % 4,
        THREAD // zero: t,
        THREAD % zero: t * 0,
        ix.clamp(THREAD - 3, -1, n - 2): np.clip(t - 3, -1, 2),
        ix.broadcast(one, n) * THREAD * THREAD - n: 4 * t * t - 4,
        Dynamic(at(table, Dynamic(at(table, THREAD), 8)), 8) * 2: picks[picks] * 2,
    }
    body = [Write(at(out, row * 8 + THREAD), IndexWord(x)) for row, x in enumerate(cases)]
    expected = np.array(list(cases.values()), np.int32)
    kernel = kernel_of(body, [out, table], THREAD)
    np.testing.assert_array_equal(
        run(kernel, target, [expected * 0, picks], 1, (4, 0, 1))[0], expected
    )


@on_both
def test_registers_through_loops_and_branches(target):
    """Each thread takes its own number of steps, in a 64-bit value whose words mix."""
    out, step, inner = Buffer("out", I64), Axis("step", 8), Axis("inner", 3)
    state, plain = Register("state", I64, 2), Register("plain", I64, 1)
    is_even = apply("eq", IndexWord(step % 2), 0)
    turn = [For(inner, 0, 3, [Assign(state, Shuffle(state, (1, 0)) * 1001 + plain)], True)]
    body = [
        Assign(state, Stack((const(1, I64), const(-(2**33), I64)))),
        For(step, 1, THREAD, [
            Assign(plain, cast(IndexWord(step - 4), I64)),
            If(is_even, turn, [Assign(state, (state >> 32) + state / plain)]),
        ]),
        Write(at(out, THREAD * 2, 2), state),
    ]  # fmt: skip
    expected = np.tile(np.array([1, -(2**33)]), (8, 1))
    for n in range(1, 7):
        x = expected[n + 1 :]
        for _ in range(3 * (n % 2 == 0)):
            x[:] = x[:, ::-1] * 1001 + (n - 4)
        if n % 2:
            x[:] = (x >> 32) + (x - np.fmod(x, n - 4)) // (n - 4)
    result, _ = run(kernel_of(body, [out], THREAD), target, [expected * 0])
    np.testing.assert_array_equal(result, expected)


def test_a_read_of_the_result_sees_the_last_write():
    out = Buffer("out", I8)
    body = [Write(at(out, THREAD), at(out, THREAD) * 3 + 1)] * 3
    for target in (LAVAPIPE, BASELINE):
        result, _ = run(kernel_of(body, [out], THREAD), target, [np.arange(8, dtype=np.int8)])
        np.testing.assert_array_equal(result, np.arange(8, dtype=np.int8) * 27 + 13)


def test_a_grid_of_several_axes_runs_each_task_once():
    groups, out = 65_539, Buffer("out", I32)
    task = Axis("task", groups)
    body = [Write(at(out, task), at(out, task) + IndexWord(task))]
    kernel = kernel_of(body, [out], Axis("thread", 1), task)
    result, _ = run(kernel, BASELINE, [np.ones(groups + 9, np.int32)], groups)
    np.testing.assert_array_equal(result, [*range(1, groups + 1), *[1] * 9])


@pytest.mark.parametrize("limit", [7, 8])
def test_faults(limit):
    out, fault = Buffer("out", I32), Fault("an index is out of range")
    body = [If(IndexWord(THREAD) >= limit, [fault], []), Write(at(out, THREAD), const(5, I32))]
    result, code = run(kernel_of(body, [out], THREAD), BASELINE, [np.zeros(8, np.int32)])
    assert (code, list(result)) == (fault.code if limit == 7 else 0, [5] * 8)


@pytest.mark.parametrize("dtype", [F32, I64], ids=str)
def test_exchanges(dtype):
    out, thread = Buffer("out", dtype), Axis("thread", 32)
    total, other = Register("total", dtype, 1), Register("other", dtype, 1)
    body = [Assign(total, at(out, thread))]
    for bits in (1, 2, 4):
        body += [Assign(other, Exchange(total, bits)), Assign(total, total + other)]
    kernel, x = kernel_of([*body, Write(at(out, thread), total)], [out], thread), values(dtype, 32)
    result, _ = run(kernel, replace(BASELINE, subgroup=8), [x])
    np.testing.assert_array_equal(result, x.reshape(4, 8).sum(1).repeat(8))


@pytest.mark.parametrize("width", [2, 8])
@pytest.mark.parametrize("is_transposed", [False, True])
def test_cooperative_matrices(is_transposed, width):
    """Each of two subgroups sums two products, scales the sum, and stores it."""
    (product,), thread, step = LAVAPIPE.matrices, Axis("thread", 16), Axis("step", 2)
    out, source = Buffer("out", F32), Buffer("source", U16)
    factors, tile = Buffer("factors", U16, 512), Buffer("tile", F32, 128)
    lhs, rhs = Register("lhs", U16, 8), Register("rhs", U16, 8)
    total, scale = (Accumulator(name, F32, 8, product) for name in ("total", "scale"))
    group, quads = thread // 8, [thread * 4, thread * 4 + 64]
    place = ReadMatrix(product, "result", tile, group * 8, 16, is_transposed)
    runs = [start + thread * width for start in range(0, 512, 16 * width)]

    def factor(role, address, pitch):
        return ReadMatrix(product, role, factors, address, pitch, is_transposed)

    body = [
        *(Write(at(factors, x, width), at(source, x, width)) for x in runs),
        *(Write(at(tile, x, 4), at(out, x, 4)) for x in quads),
        Barrier(),
        Assign(total, const(0.5, F32)),
        For(step, 0, 2, [
            Assign(lhs, factor("lhs", group * 128 + step * 8, 16)),
            Assign(rhs, factor("rhs", 256 + step * 8, 32)),
            Assign(total, MatrixProduct(product, lhs, rhs, total)),
        ]),
        Assign(scale, place),
        Assign(total, total * scale),
        Barrier(),
        WriteMatrix(place, total),
        Barrier(),
        *(Write(at(out, x, 4), at(tile, x, 4)) for x in quads),
    ]  # fmt: skip
    rng = np.random.default_rng(0)
    x, scales = rng.integers(-9, 9, 512).astype(np.float16), rng.integers(-9, 9, (8, 2, 8))
    a, b = x[:256].reshape(2, 8, 2, 8), x[256:].reshape(8, 4, 8)[:, :2]
    sums = np.einsum("gksm,ksn->ngm" if is_transposed else "gmsk,nsk->mgn", a, b, dtype=np.float32)
    kernel = kernel_of(body, [out, source], thread, None, [factors, tile])
    result, _ = run(kernel, LAVAPIPE, [scales.astype(np.float32), x.view(np.uint16)])
    np.testing.assert_array_equal(result, (sums + 0.5) * scales)
    assert binary_of(kernel, LAVAPIPE).features == ("cooperative_matrix", "float_controls")


@pytest.mark.parametrize(
    ("dtype", "features"),
    [
        (I32, ()),
        (I8, ("storage8",)),
        (U16, ("storage16",)),
        (I64, ("i64",)),
        (F32, ("float_controls",)),
        (F64, ("f64", "float_controls")),
    ],
    ids=str,
)
def test_only_what_is_used_is_asked_for(dtype, features):
    out = Buffer("out", dtype)
    kernel = kernel_of([Write(at(out, THREAD), at(out, THREAD) + 1)], [out], THREAD)
    assert binary_of(kernel, LAVAPIPE).features == features
    listed = instructions(binary_of(kernel, BASELINE).content)
    assert [operands for op, operands in listed if op == Op.Capability] == [(Capability.Shader,)]


def test_figures_come_from_the_words():
    out, shared = Buffer("out", F32, None, True), Buffer("shared", F32, 1236)
    body = [Write(at(out, 0, 4), at(shared, 0, 4))]
    binary = binary_of(kernel_of(body, [out], Axis("thread", 96), None, [shared]), BASELINE)
    assert (binary.shared_bytes, binary.workgroup, binary.features) == (
        4944,
        (96, 1, 1),
        ("paging",),
    )
    longer = binary.content.replace(struct.pack("<I", 1236 // 4), struct.pack("<I", 1000))
    assert read_back(longer).shared_bytes == 16_000
