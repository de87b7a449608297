"""`benchmark --profile`: the time and the work of each kernel."""

import numpy as np
import onnx
import pytest

from support.models import Net
from tilefit import api
from tilefit.cli.main import main


def product():
    net = Net()
    weights = net.constant(np.ones((40, 32), np.float32))
    return net.model(net.MatMul(net.input("x", ("rows", 40)), weights))


def test_a_profile_counts_the_work_of_each_call():
    function = api.load(api.compile(product()))["main"]
    profile = function._module.start_profile()
    for rows in (3, 70):
        function(np.ones((rows, 40), np.float32))
    (use,) = profile.kernels().values()
    assert (use.launches, use.operations) == (2, 2 * 73 * 40 * 32)
    assert use.bytes == 4 * (73 * 40 + 2 * 40 * 32 + 73 * 32)
    assert 0 < use.seconds < 5


@pytest.mark.slow
def test_the_command_lists_kernels_and_refuses_a_gpu(tmp_path, capsys):
    onnx.save(product(), tmp_path / "m.onnx")
    command = ["benchmark", str(tmp_path / "m.onnx"), "--profile", "--precise"]
    assert main(command) == 0
    kernel, *others = rows = [x.split() for x in capsys.readouterr().out.splitlines()[-3:]]
    assert (kernel[0], kernel[3]) == ("contraction_1", "1") and "MatMul" in kernel
    assert [row[0] for row in others] == ["(control)", "(python)"]
    shares = [float(row[2].rstrip("%")) for row in rows]
    assert min(shares) > 0 and sum(shares) == pytest.approx(100, abs=0.2)
    assert main([*command, "--target", "vulkan:rdna3", "--device", "simulator"]) == 2
    assert "--profile is for CPU modules" in capsys.readouterr().err
