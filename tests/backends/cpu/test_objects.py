"""Object files from LLVM: their frames, their symbols, and the failure to make one."""

import pytest

from tilefit.backends.cpu.codegen import assemble, llvm_module
from tilefit.backends.cpu.link import link
from tilefit.backends.cpu.objects import read_object
from tilefit.errors import InternalError
from tilefit.runtime import host
from tilefit.targets.cpu import TARGETS


def function_with_stack(size, target, body="store volatile i8 1, ptr %array"):
    text = f"define hidden void @f() #0 {{\n%array = alloca [{size} x i8]\n{body}\nret void\n}}"
    return read_object(
        assemble(llvm_module(f"{text}\ndeclare hidden void @g()", target), target).result()
    )


@pytest.mark.parametrize("name", TARGETS)
@pytest.mark.parametrize("size", [100, 40_000])
def test_stack_frames_are_read_from_the_binary(name, size):
    assert size <= function_with_stack(size, TARGETS[name]).frames["f"] <= size + 32


def test_an_undefined_symbol_is_caught_before_it_is_called():
    with pytest.raises(InternalError, match="calls g, which nothing defines"):
        link([function_with_stack(8, host.best_target(), "call void @g()")])


@pytest.mark.slow
def test_a_fault_in_llvm_ends_only_its_worker():
    target = host.best_target()
    for _ in range(9):
        with pytest.raises(InternalError, match="LLVM stopped"):
            assemble("this is no IR", target).result()
    assert function_with_stack(64, target).frames["f"] >= 64
