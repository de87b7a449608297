"""Object files from LLVM: their frames, their symbols, and the failure to make one."""

import io

import pytest
from elftools.dwarf.callframe import FDE
from elftools.elf.elffile import ELFFile

from tilefit.backends.cpu.codegen import assemble, llvm_module, pool_module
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


@pytest.mark.parametrize("name", TARGETS)
def test_frames_and_functions_are_those_that_pyelftools_finds(name):
    content = assemble(pool_module(TARGETS[name]), TARGETS[name]).result()
    ours, elf = read_object(content), ELFFile(io.BytesIO(content))
    entries = elf.get_dwarf_info(relocate_dwarf_sections=False).EH_CFI_entries()
    tables = (x.get_decoded().table for x in entries if isinstance(x, FDE))
    assert list(ours.frames.values()) == [max(row["cfa"].offset for row in x) for x in tables]
    symbols = elf.get_section_by_name(".symtab").iter_symbols()
    starts = {x.name: x["st_value"] for x in symbols if x["st_info"]["type"] == "STT_FUNC"}
    assert {name: place.offset for name, place in ours.functions.items()} == starts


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
