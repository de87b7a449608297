"""The lane layouts of matrix instructions, against the formulas that their vendors publish.

NVIDIA's are in the PTX manual and in CUTLASS, and AMD's come from its matrix instruction
calculator. Each gives the row and column of element `i` of lane `t`; for `rhs`, n and then k.
"""

import pytest

from tilefit.targets import matrix


def mma_result(t, i):
    return t // 4 + i // 2 * 8, t % 4 * 2 + i % 2


MMA = {
    "m16n8k8.f16": (mma_result, lambda t, i: (t // 4, t % 4 * 2 + i)),
    "m16n8k16.f16": (
        lambda t, i: (t // 4 + i // 2 % 2 * 8, t % 4 * 2 + i % 2 + i // 4 * 8),
        lambda t, i: (t // 4, t % 4 * 2 + i % 2 + i // 2 * 8),
    ),
    "m8n8k16.s8": (lambda t, i: (t // 4, t % 4 * 4 + i),) * 2,
    "m16n8k32.s8": (
        lambda t, i: (t // 4 + i // 4 % 2 * 8, t % 4 * 4 + i % 4 + i // 8 * 16),
        lambda t, i: (t // 4, t % 4 * 4 + i % 4 + i // 4 * 16),
    ),
    "m16n8k8.tf32": (
        lambda t, i: (t // 4 + i % 2 * 8, t % 4 + i // 2 * 4),
        lambda t, i: (t // 4, t % 4 + i * 4),
    ),
}


def assert_layouts(instruction, lanes, *formulas):
    for role, formula in zip(("lhs", "rhs", "result"), formulas, strict=True):
        layout, (rows, columns) = instruction.layout(role), instruction.shape(role)
        places = [(t, i) for t in range(lanes) for i in range(layout.width)]
        positions = [layout.position(*place) for place in places]
        assert positions == [formula(*place) for place in places], role
        assert len(set(positions)) == rows * columns


def named(*instructions):
    return pytest.mark.parametrize("instruction", instructions, ids=lambda i: i.name)


@named(*matrix.TURING, *matrix.AMPERE, matrix.TF32)
def test_mma(instruction):
    operands = MMA[instruction.name.removeprefix("mma.").replace("bf16", "f16")]
    assert_layouts(instruction, 32, *operands, mma_result)


def test_the_four_products_of_volta_tile_one_matrix():
    def corner(t):
        """Which product a lane takes part in is the chip's choice, and where that lies is ours."""
        return t // 4 % 2 * 8, t // 8 % 2 * 8

    def result(t, i):
        row, column = (t & 1) + (i & 2) + t // 16 * 4, (i & 4) + (t & 2) + (i & 1)
        return corner(t)[0] + row, corner(t)[1] + column

    assert_layouts(
        *matrix.VOLTA,
        32,
        lambda t, i: (corner(t)[0] + t % 4 + t // 16 * 4, i),
        lambda t, i: (corner(t)[1] + t % 4 + t // 16 * 4, i),
        result,
    )


@named(*dict.fromkeys(matrix.CDNA1 + matrix.CDNA2 + matrix.CDNA3 + matrix.CDNA4))
def test_mfma(instruction):
    operands = (lambda t, i: (t % 16, t // 16 * instruction.k // 4 + i),) * 2
    assert_layouts(instruction, 64, *operands, lambda t, i: (t // 16 * 4 + i, t % 16))


@named(*matrix.RDNA3)
def test_rdna3_wmma(instruction):
    operands = (lambda t, i: (t % 16, i),) * 2
    assert_layouts(instruction, 32, *operands, lambda t, i: (2 * i + t // 16, t % 16))


@named(*matrix.RDNA4)
def test_rdna4_wmma_takes_both_operands_in_one_order_of_k(instruction):
    def operand(t, i):
        if instruction.operand.size == 1:
            return t % 16, t // 16 * 8 + i
        k = i // 4 * 8 + t // 16 * 4 + i % 4
        return t % 16, (0, 8, 4, 12)[k // 4] + k % 4

    assert_layouts(instruction, 32, operand, operand, lambda t, i: (t // 16 * 8 + i, t % 16))
