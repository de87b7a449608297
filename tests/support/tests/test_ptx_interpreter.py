"""The PTX interpreter itself, on PTX written by hand."""

import ml_dtypes
import numpy as np
import pytest

from support import ptx

TEMPLATE = """
.version 7.0
.target sm_80
.address_size 64
.shared .align 16 .b8 tile[1024];
.extern .shared .align 16 .b8 more[];
.visible .entry kernel(.param .u64 .ptr .global .align 1 result, .param .u64 operand)
.maxntid 64, 1, 1
{
    .reg .pred %p<4>; .reg .b16 %h<4>; .reg .b32 %r<16>; .reg .b64 %d<4>;
    .reg .b32 %t, %own; .reg .b64 %y, %x;
    mov.u32 %t, %tid.x; mov.u32 %r0, %ctaid.y; mov.u32 %r1, %ntid.x;
    mad.lo.s32 %r0, %r0, %r1, %t;
    ld.param.u64 %y, [result]; mad.wide.u32 %y, %r0, 16, %y;  // each thread has 16 bytes
    ld.param.u64 %x, [operand]; mad.wide.u32 %x, %r0, 16, %x;
    mov.u32 %own, tile; mad.lo.s32 %own, %t, 16, %own;
    ld.global.nc.v4.b32 {%r0, %r1, %r2, %r3}, [%x];
    BODY
    st.global.v4.b32 [%y], {%r0, %r1, %r2, %r3};
    ret;
}
"""
DATA = np.arange(2 * 64 * 4, dtype=np.uint32).reshape(2, 64, 4)
THREAD = np.arange(64)


def run(body, data=DATA, dynamic=0):
    memory, entry = ptx.Memory(), ptx.parse(TEMPLATE.replace("BODY", body)).entries["kernel"]
    y, x = (memory.allocate(data.nbytes) for _ in range(2))
    memory.view(x, data.nbytes)[:] = data.reshape(-1).view(np.uint8)
    arguments = [address.to_bytes(8, "little") for address in (y, x)]
    ptx.launch(entry, (1, len(data), 1), (data.shape[1], 1, 1), dynamic, arguments, memory)
    return memory.view(y, data.nbytes).view(data.dtype).reshape(data.shape)


def test_a_module_tells_what_a_driver_asks():
    module = ptx.parse(TEMPLATE.replace("BODY", ""))
    entry = module.entries["kernel"]
    assert (module.version, module.target) == ((7, 0), "sm_80")
    assert entry.parameters == [("result", 8), ("operand", 8)]
    assert (entry.shared_bytes, entry.max_threads) == (1024, 64)


@pytest.mark.parametrize(
    ("body", "expected"),
    [
        ("div.s32 %r0, -7, 2;", -3),
        ("rem.s32 %r0, -7, 2;", -1),
        ("mul.hi.s32 %r0, -2147483648, 6;", -3),
        ("mul.hi.u64 %d0, -1, 5; cvt.u32.u64 %r0, %d0;", 4),
        ("shr.s32 %r0, -8, 300;", -1),
        ("shr.u32 %r0, -8, 29;", 7),
        ("shl.b32 %r0, 1, 32;", 0),
        ("shf.l.wrap.b32 %r0, 0x80000000, 1, 33;", 3),
        ("bfe.s32 %r0, 0xA50, 8, 4;", -6),
        ("bfe.u32 %r0, 0xA50, 4, 8;", 0xA5),
        ("bfi.b32 %r0, 0x1F, 0x1234, 4, 4;", 0x12F4),
        ("prmt.b32 %r0, 0x33221180, 0x77665544, 0x1807U;", 0x11FF8077),
        ("mov.b16 %h0, 0x80; cvt.s32.s8 %r0, %h0;", -128),
        ("mov.b16 %h0, 1; mov.b16 %h1, 2; mov.b32 %r0, {%h0, %h1};", 0x20001),
        ("mov.b32 %r0, 0x70005; { .reg .b16 x; mov.b32 {_, x}, %r0; cvt.u32.u16 %r0, x; }", 7),
        ("cvt.rzi.s32.f32 %r0, 0f7F800000;", 2**31 - 1),
        ("cvt.rzi.s32.f32 %r0, 0f7FC00000;", 0),
        ("cvt.rni.s32.f32 %r0, 0f40200000;", 2),
        ("cvt.rn.f16x2.f32 %r0, 0f3F800000, 0fC0000000;", 0x3C00C000),
        ("cvt.rna.tf32.f32 %r0, 0f3F801000;", 0x3F802000),
        ("fma.rn.f32 %r0, 0f3F800001, 0f3F800001, 0fBF800002;", 0x28800000),
        ("max.f32 %r0, 0f7FC00000, 0f3F800000;", 0x3F800000),
        ("max.NaN.f32 %r0, 0f7FC00000, 0f3F800000;", 0x7FC00000),
        ("min.f32 %r0, 0f00000000, 0f80000000;", 0x80000000),
        ("copysign.f32 %r0, 0fBF800000, 0f40000000;", 0xC0000000),
        ("ex2.approx.ftz.f32 %r0, 0fC3020000;", 0),
        ("setp.ne.f32 %p0, 0f7FC00000, 0f00000000; selp.b32 %r0, 1, 2, %p0;", 2),
        ("setp.ltu.f32 %p0, 0f7FC00000, 0f00000000; selp.b32 %r0, 1, 2, %p0;", 1),
        ("mov.b16 %h0, 0x4200; sub.rn.f32.f16 %r0, %h0, 0f3F800000;", 0x40000000),
        ("mov.b16 %h0, 0x4000; fma.rn.f32.bf16 %r0, %h0, %h0, 0f3F800000;", 0x40A00000),
        ("add.s16x2 %r0, 0x1FFFF, 0x10001;", 0x20000),
    ],
)
def test_an_instruction(body, expected):
    assert (run(body)[..., 0] == expected % 2**32).all()


def test_threads_part_and_meet_again():
    """The loop lies after the barrier in the text, so the first to leave it must wait there."""
    result = run("""
        mov.u32 %r0, 0; mov.u32 %r4, 0; bra.uni test;
    meet:
        st.shared.u32 [%own], %r0; bar.sync 0;
        xor.b32 %r5, %own, 1008; ld.shared.u32 %r1, [%r5];
        shfl.sync.bfly.b32 %r2, %r0, 16, 31, -1; shfl.sync.down.b32 %r3, %t, 1, 31, -1;
        bra.uni end;
    step:
        add.s32 %r4, %r4, 1; add.s32 %r0, %r0, %r4;
    test:
        setp.ge.u32 %p0, %r4, %t; @!%p0 bra step; bra.uni meet;
    end:
    """)
    sums = THREAD * (THREAD + 1) // 2
    expected = sums, sums[::-1], sums[THREAD ^ 16], THREAD + (THREAD % 32 < 31)
    assert (result == np.stack(expected, axis=1)).all()


def test_copies_arrive_when_awaited():
    result = run(
        """
        mov.u32 %r5, more; mad.lo.s32 %r5, %t, 16, %r5;
        cp.async.cg.shared.global [%own], [%x], 16, 4; cp.async.commit_group;
        cp.async.ca.shared.global [%r5], [%x+8], 4; cp.async.commit_group;
        cp.async.wait_group 1; ld.shared.v2.b32 {%r0, %r1}, [%own]; ld.shared.b32 %r2, [%r5];
        cp.async.wait_group 0; ld.shared.b32 %r3, [%r5];
        """,
        dynamic=1024,
    )
    assert (result[..., 0] == DATA[..., 0]).all() and (result[..., 3] == DATA[..., 2]).all()
    assert (result[..., 1] == 0).all() and (result[..., 2] == 2**32 - 1).all()


@pytest.mark.parametrize("kind", ["f16", "bf16"])
def test_ldmatrix_feeds_mma(kind):
    """The usual idiom: A is 16x16 in four blocks, and B, which is 16x8, is read transposed."""
    rng = np.random.default_rng(0)
    a, b = rng.integers(-9, 9, (16, 16)), rng.integers(-9, 9, (16, 8))
    data = np.concatenate([a.ravel(), b.ravel(), np.zeros(128)])
    data = data.astype({"f16": np.float16, "bf16": ml_dtypes.bfloat16}[kind]).reshape(1, 64, 8)
    body = f"""
        st.shared.v4.b32 [%own], {{%r0, %r1, %r2, %r3}}; bar.sync 0;
        and.b32 %r4, %t, 15; and.b32 %r5, %t, 16; mad.lo.s32 %r5, %r4, 32, %r5; shl.b32 %r4, %r4, 4;
        ldmatrix.sync.aligned.m8n8.x4.shared.b16 {{%r6, %r7, %r8, %r9}}, [%r5];
        ldmatrix.sync.aligned.m8n8.x2.trans.shared.b16 {{%r10, %r11}}, [%r4+512];
        mov.b32 %r0, 0f3F800000;
        mma.sync.aligned.m16n8k16.row.col.f32.{kind}.{kind}.f32 {{%r0, %r1, %r2, %r3}},
            {{%r6, %r7, %r8, %r9}}, {{%r10, %r11}}, {{%r0, %r0, %r0, %r0}};
    """
    result = run(body, data).view(np.float32)[0, :32].reshape(8, 4, 2, 2).transpose(2, 0, 1, 3)
    np.testing.assert_array_equal(result.reshape(16, 8), a @ b + 1)


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("sin.approx.f32 %r0, %r0;", "unknown instruction sin"),
        ("add.rz.f32 %r0, %r0, %r0;", "unknown instruction add.rz"),
        ("mov.b32 %q1, 0;", "%q1 is not declared"),
        ("ld.global.b32 %r0, [%x+16];", "out of range"),
        ("st.global.b32 [%y+-4], %r0;", "out of range"),
        ("ld.global.v2.b32 {%r0, %r1}, [%x+4];", "misaligned"),
        ("st.shared.b32 [%own+16], %r0;", "out of range"),
        ("st.shared.b32 [more], %r0;", "out of range"),
        ("ldmatrix.sync.aligned.m8n8.x1.shared.b16 {%r0}, [%own+8];", "misaligned"),
        ("cp.async.cg.shared.global [%own], [%x], 8;", "cannot copy 8"),
        ("setp.lt.u32 %p0, %t, 32; @%p0 bar.sync 0; @!%p0 bar.sync 0;", "part of a block"),
        ("setp.lt.u32 %p0, %t, 9; @%p0 shfl.sync.bfly.b32 %r0, %t, 1, 31, -1;", "takes no part"),
    ],
)
def test_a_fault_is_an_error(body, message):
    with pytest.raises(ptx.PtxError, match=message):
        run(body)
