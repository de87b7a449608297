"""The simulator as users meet it: through `load` and the command line."""

import numpy as np
import onnx
import pytest

import tilefit
from support.messages import assert_mentions
from support.models import Net
from tilefit.cli.main import main
from tilefit.runtime.simulator import banks
from tilefit.runtime.simulator.device import bank_conflicts
from tilefit.schedule.gpu.plan import Workgroup


def transposition():
    net = Net()
    return net.model(net.Transpose(net.input("x", (64, 96))))


def test_a_schedule_that_forgets_its_barriers_is_caught(monkeypatch):
    x = np.arange(64 * 96, dtype=np.float32).reshape(64, 96)
    model = tilefit.load(tilefit.compile(transposition(), "rocm:gfx942"), "simulator")
    np.testing.assert_array_equal(model(x), x.T)
    monkeypatch.setattr(Workgroup, "barrier", lambda group: None)
    model = tilefit.load(tilefit.compile(transposition(), "rocm:gfx942"), "simulator")
    with pytest.raises(tilefit.Error, match=r"kernel \w+ at `.*`: race in shared memory"):
        model(x)


def test_a_module_file_is_refused(tmp_path):
    tilefit.compile(transposition(), "vulkan:baseline").save(tmp_path / "m.tfit")
    with pytest.raises(tilefit.Error, match="give it the model itself"):
        tilefit.load(tmp_path / "m.tfit", "simulator")


def test_bank_conflicts_reach_the_user(tmp_path, capsys, monkeypatch):
    monkeypatch.setattr(banks, "vector_cost", lambda *_: banks.Cost(phases=1, cycles=7, ways=7))
    model = tilefit.load(tilefit.compile(transposition(), "vulkan:rdna3"), "simulator")
    model(np.zeros((64, 96), np.float32))
    assert [use.ways for use in bank_conflicts(model._module)] == [7, 7]  # a write and a read
    onnx.save(transposition(), tmp_path / "m.onnx")
    flags = "--target vulkan:rdna3 --device simulator --input 64x96xf32=3 --expect 96x64xf32=3"
    assert main(["run", str(tmp_path / "m.onnx"), *flags.split()]) == 0
    assert_mentions(capsys.readouterr().err, "2 statements", "7-way", "kernel")


def test_unique_rows_reads_nothing_before_the_first():
    net, x = Net(), np.float32([[2, 0, 1], [1, 5, 5], [2, 0, 1]])
    module = tilefit.compile(net.model(net.Unique(net.input("x", x.shape), axis=0)), "vulkan:rdna3")
    np.testing.assert_array_equal(tilefit.load(module, "simulator")(x), np.unique(x, axis=0))
