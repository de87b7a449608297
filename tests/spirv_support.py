"""Kernels built by hand, and their SPIR-V."""

import subprocess

from support import tool

from tilefit.backends.spirv import codegen
from tilefit.ir.index import Axis
from tilefit.ir.kernel import Kernel


def kernel_of(body, parameters, threads, task=None, scratch=()):
    task = task or Axis("task", 1)
    return Kernel("k", tuple(parameters), tuple(scratch), task, body, 1, "", False, threads, 32)


def validate(content):
    command = [tool("spirv-val"), "--target-env", "vulkan1.1", "-"]
    result = subprocess.run(command, input=content, capture_output=True, check=False)
    assert result.returncode == 0, result.stderr.decode()


def binary_of(kernel, target):
    binary = codegen.start(kernel, target, lambda suffix, text: None)()
    validate(binary.content)
    return binary
