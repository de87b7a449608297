"""PTX from kernels built by hand. Wherever a test has figures, ptxas has assembled the code."""

import os
import re
from dataclasses import replace

import pytest
from llvm_kernels import (
    CUDA,
    every_op_kernel,
    exchange_kernel,
    hungry_kernel,
    product_kernel,
    shared_kernel,
    start,
)

from tilefit.backends.ptx import ptxas
from tilefit.errors import InternalError
from tilefit.targets import matrix
from tilefit.targets.gpu import TARGETS

SM_80 = TARGETS["cuda:sm_80"]
# From the PTX manual: the first version that has both the chip and its matrix instructions.
VERSIONS = {70: 6.4, 75: 6.5, 80: 7.0, 86: 7.1, 89: 7.8, 90: 7.8, 100: 8.6, 120: 8.7}


def assembled(kernel, target):
    if not ptxas.installed():
        (pytest.fail if os.environ.get("CI") == "true" else pytest.skip)("ptxas is not installed")
    binary = start(kernel, target)()
    assert binary.registers > 0
    return binary


@pytest.mark.parametrize("target", CUDA, ids=lambda target: target.chip)
def test_every_matrix_instruction_assembles(target):
    for instruction in target.matrices + (matrix.TF32,) * (target is SM_80):
        binary = assembled(product_kernel(target, instruction), target)
        text = binary.content.decode()
        assert f".version {VERSIONS[int(target.chip[3:])]}\n.target {target.chip}\n" in text
        assert text.count(f"mma.sync.aligned.{instruction.name.split('.')[1]}.row.col") == 1
        assert text.count("ldmatrix") == 2 * ("load_matrix" in target.features)
        assert text.count("cp.async.cg") == 2 * ("async_copy" in target.features)
        assert "prmt" not in text  # operands are never taken apart
        assert (binary.workgroup, binary.spill_bytes, binary.stack_bytes) == ((32, 1, 1), 0, 0)


@pytest.mark.parametrize(
    ("chip", "lanes", "index_bits"), [("sm_70", 1, 64), ("sm_80", 2, 32), ("sm_120", 2, 32)]
)
def test_every_op_assembles_without_a_call(chip, lanes, index_bits):
    binary = assembled(every_op_kernel(lanes, index_bits), TARGETS[f"cuda:{chip}"])
    assert not re.search(rb"\bcall\b|\.func|\.local", binary.content)


def test_an_exchange_is_one_shuffle():
    assert assembled(exchange_kernel(SM_80), SM_80).content.count(b"shfl.sync.bfly.b32") == 32


def test_a_masked_read_is_one_predicated_load():
    target = TARGETS["cuda:sm_75"]
    text = start(product_kernel(target, target.matrices[0]), target)().content.decode()
    assert len(re.findall(r"@%p\d+ ld\.global\.nc\.v4\.b32", text)) == 1
    assert "selp" not in text


@pytest.mark.parametrize(("words", "is_dynamic"), [(12288, False), (12304, True)])
def test_shared_memory_over_48_kib_is_dynamic(words, is_dynamic):
    binary = assembled(shared_kernel(words), SM_80)
    assert binary.shared_bytes == 4 * words
    assert (b".extern .shared" in binary.content) == is_dynamic


def test_spills_are_read_back_when_the_limit_or_the_block_leaves_too_few_registers():
    free = assembled(hungry_kernel(20), SM_80)
    assert free.registers > 80
    assert (free.spill_bytes, free.stack_bytes) == (0, 0)
    limited = assembled(hungry_kernel(20), replace(SM_80, register_limit=64))
    crowded = assembled(hungry_kernel(20, threads=1024), SM_80)
    for binary in (limited, crowded):
        assert binary.registers <= 64
        assert min(binary.spill_bytes, binary.stack_bytes) >= 4 * (80 - 64)


def fake_ptxas(folder, message):
    path = folder / "ptxas"
    path.write_text(f'#!/bin/sh\necho "{message}" >&2\nexit 255\n')
    path.chmod(0o755)
    return str(path)


@pytest.mark.parametrize(
    "complaint",
    [
        "ptxas fatal   : Value 'sm_80' is not defined for option 'gpu-name'",
        "ptxas kernel.ptx, line 5; fatal   : Unsupported .version 7.0; current version is '6.5'",
    ],
)
def test_a_ptxas_that_is_too_old_counts_as_absent(complaint, tmp_path, monkeypatch):
    programs = (fake_ptxas(tmp_path, complaint), str(tmp_path / "gone"))
    monkeypatch.setattr(ptxas, "installed", lambda: programs)
    binary = start(shared_kernel(64), SM_80)()
    assert (binary.registers, binary.spill_bytes, binary.stack_bytes) == (None, None, None)
    assert (binary.shared_bytes, binary.workgroup) == (256, (64, 1, 1))


def test_code_that_ptxas_refuses_is_an_internal_error(tmp_path, monkeypatch):
    monkeypatch.setattr(ptxas, "installed", lambda: (fake_ptxas(tmp_path, "error: no such op"),))
    with pytest.raises(InternalError, match="no such op"):
        start(shared_kernel(64), SM_80)()
