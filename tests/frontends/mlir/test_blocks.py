"""Functions of several blocks, against the same control flow in Python."""

import random

import numpy as np
import pytest

import tilefit
from support.mlir import check, f32, i32, refusal
from tilefit.frontends.mlir.parser import parse
from tilefit.frontends.mlir.printer import print_operations
from tilefit.frontends.mlir.text import Text

# The block that returns is not the last, and it reads values of the loop.
POWER = """func.func @main(%x: tensor<?xf32>, %n: i32) -> (tensor<?xf32>, i32) {
  %zero = arith.constant 0 : i32
  %one = arith.constant 1 : i32
  cf.br ^head(%zero, %x : i32, tensor<?xf32>)
^head(%i: i32, %y: tensor<?xf32>):
  %next = arith.addi %i, %one : i32
  %more = arith.cmpi slt, %i, %n : i32
  cf.cond_br %more, ^body, ^exit
^exit:
  return %y, %next : tensor<?xf32>, i32
^body:
  %z = arith.mulf %y, %x : tensor<?xf32>
  cf.br ^head(%next, %z : i32, tensor<?xf32>)
}"""


def test_a_loop_of_blocks():
    x = f32([2, 3])
    check(POWER, *(([x, i32(n)], [x ** (n + 1), i32(n + 1)]) for n in (0, 3)))


def test_blocks_are_printed_as_they_were_read():
    printed = print_operations(parse(Text(POWER.encode(), "m.mlir")))
    assert tilefit.load(tilefit.compile(printed))([2], 2)[0].tolist() == [8]


def test_a_switch_between_returns_that_store_a_global():
    model = tilefit.load(
        tilefit.compile("""util.global private mutable @last = 7 : i32
    func.func @main(%n: i32) -> i32 {
      %old = util.global.load @last : i32
      cf.switch %n : i32, [default: ^keep(%old : i32), -1: ^keep(%n : i32), 4: ^store]
    ^keep(%r: i32):
      return %r : i32
    ^store:
      util.global.store %n, @last : i32
      return %old : i32
    }""")
    )
    assert [int(model(n)) for n in (0, -1, 4, 0)] == [7, -1, 7, 4]


@pytest.mark.parametrize("seed", range(4))
def test_random_jumps(seed):
    """Any block may jump to any other, so loops overlap and have several entries."""
    rng, count = random.Random(seed), 3
    targets = [[rng.randrange(count + 1) for _ in "ab"] for _ in range(count)]
    targets[rng.randrange(count)][0] = count
    lines = [f"%c{n} = arith.constant {n} : i32" for n in (0, 1, 2, 3, 1000)]
    lines.append("cf.br ^b0(%x : i32)")
    for n, (even, odd) in enumerate(targets):
        lines.append(f"""^b{n}(%v{n}: i32):
          %t{n} = arith.muli %v{n}, %c3 : i32
          %h{n} = arith.shrsi %t{n}, %c1 : i32
          %w{n} = arith.addi %h{n}, %c{n + 1} : i32
          %big{n} = arith.cmpi sgt, %w{n}, %c1000 : i32
          cf.cond_br %big{n}, ^b{count}(%w{n} : i32), ^next{n}
        ^next{n}:
          %odd{n} = arith.trunci %w{n} : i32 to i1
          cf.cond_br %odd{n}, ^b{odd}(%w{n} : i32), ^b{even}(%w{n} : i32)""")
    lines.append(f"^b{count}(%r: i32):\nreturn %r : i32")

    def walk(value, block=0):
        while block < count and value <= 1000:
            value = value * 3 // 2 + block + 1
            block = targets[block][value % 2]
        return value

    text = "func.func @main(%x: i32) -> i32 {\n" + "\n".join(lines) + "\n}"
    check(text, *(([i32(x)], [i32(walk(x))]) for x in range(8)))


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("^body, ^exit", "^body, ^away", "there is no block '^away'"),
        ("^head(%next, %z : i32, tensor<?xf32>)", "^head", "do not match the arguments"),
        ("cf.cond_br %more, ^body, ^exit", "", "neither a branch nor a return"),
        ("return %y, %next : tensor<?xf32>, i32", "cf.br ^body", "does not end in a return"),
    ],
)
def test_bad_blocks_are_refused(old, new, message):
    assert message in refusal(POWER.replace(old, new), np.ones(1, np.float32), 1)
