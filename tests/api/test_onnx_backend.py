"""`tilefit.onnx_backend`, as ONNX's own runner drives it."""

import unittest

import numpy as np
import pytest
from onnx import helper

import tilefit
import tilefit.onnx_backend


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore")
def test_onnx_runner_drives_the_backend():
    from onnx.backend.test import BackendTest

    tests = BackendTest(tilefit.onnx_backend).test_cases["OnnxBackendNodeModelTest"]
    names = ["test_add_bcast_cpu", "test_loop11_cpu", "test_top_k_cpu"]
    result = unittest.TestSuite(map(tests, names)).run(unittest.TestResult())
    assert (result.testsRun, result.errors, result.failures, result.skipped) == (3, [], [], [])


def test_the_backend_runs_one_node():
    node = helper.make_node("Sub", ["a", "b"], ["c"])
    assert tilefit.onnx_backend.run_node(node, [np.int32([5, 7]), np.int32(2)]).c.tolist() == [3, 5]
