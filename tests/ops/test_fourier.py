"""Fourier transforms against NumPy's."""

import numpy as np
import pytest

import tilefit
from support.mlir import check_body, sample, torch_type_of
from support.models import Net, check, compile_for, optimized
from tilefit.ir.address import points
from tilefit.ir.reduction import Reduce
from tilefit.ir.term import find


def pairs(z, dtype=np.float32):
    return np.stack([z.real, z.imag], -1).astype(dtype)


def numpy_dft(length=None, axis=1, inverse=0, onesided=0):
    def oracle(model, inputs):
        x = inputs[0].astype(np.float64)
        z = x[..., 0] + 1j * x[..., 1] if x.shape[-1] == 2 else x[..., 0]
        if inverse and onesided:
            return [np.fft.irfft(z, length, axis)[..., None].astype(inputs[0].dtype)]
        transform = np.fft.ifft if inverse else np.fft.rfft if onesided else np.fft.fft
        return [pairs(transform(z, length, axis), inputs[0].dtype)]

    return oracle


# One product; several; a factor above the usual radix; primes; twice a prime.
@pytest.mark.parametrize("length", [1, 7, 400, 37 * 9, 4099, 2 * 101])
def test_a_fixed_length(length):
    net = Net()
    y = net.DFT(net.input("x", ("n", length, 2)))
    check(net, y, sizes=[{"n": 3}, {"n": 0}], oracle=numpy_dft(), tolerance=2e-6)


@pytest.mark.slow
def test_a_dynamic_length():
    net, options = Net(), {"inverse": 1, "onesided": 1}
    y = net.DFT(net.input("x", (2, "n", 3, 2)), **options)
    sizes = [{"n": n} for n in (2, 9, 33, 34, 65, 66, 1010)]
    check(net, y, sizes=sizes, oracle=numpy_dft(**options), tolerance=4e-6)


@pytest.mark.parametrize(("length", "inverse", "onesided"), [(5, 1, 0), (90, 0, 1), (71, 1, 1)])
def test_doubles_that_are_cut_or_padded(length, inverse, onesided):
    net, options = Net(), {"axis": 0, "inverse": inverse, "onesided": onesided}
    y = net.DFT(net.input("x", (20, 3, 1 + inverse), np.float64), np.int64(length), **options)
    check(net, y, oracle=numpy_dft(length, **options), tolerance=1e-14)


@pytest.mark.parametrize("length", [4096, 4099])
def test_the_work_is_n_log_n(length):
    net = Net()
    graph = optimized(net.model(net.DFT(net.input("x", (1, length, 2)))))
    sums = [(node, total) for node in graph.nodes for total in find(Reduce, node.body)]
    products = sum(points(node.axes) * points(total.axes) for node, total in sums)
    assert length < products < 150 * length * np.log2(length)


def test_short_time_transform():
    net = Net()
    x, step, window = sample(2, 300, 1), np.array(32), sample(80)
    given = net.input("x", (2, "n", 1)), net.input("step", (), np.int64), window
    model = tilefit.load(compile_for(net.model(net.STFT(*given))))
    frames = np.lib.stride_tricks.sliding_window_view(x[..., 0], 80, 1)[:, ::32]
    result = model(x, step)
    np.testing.assert_allclose(result, pairs(np.fft.rfft(frames * window)), atol=2e-5)


@pytest.mark.parametrize("norm", ["ortho", "forward"])
def test_aten_transforms(norm):
    x = sample(3, 6, 10)
    spectrum = np.fft.rfft2(x, (4, 12), norm=norm)
    expected = {
        "p": pairs(spectrum),
        "y": np.fft.irfftn(spectrum, axes=(0, 1, 2), norm=norm).astype(np.float32),
        "i": np.fft.ifft(spectrum, 12, -2, norm).imag.astype(np.float32),
    }
    z, long = (f"!torch.vtensor<[3,{n},7],complex<f32>>" for n in (4, 12))
    ints, pair = "!torch.list<int>", "(!torch.int, !torch.int) -> !torch.list<int>"
    body = f"""
    %none = torch.constant.none
    %norm = torch.constant.str "{norm}"
    %c4 = torch.constant.int 4
    %c12 = torch.constant.int 12
    %m1 = torch.constant.int -1
    %m2 = torch.constant.int -2
    %s = torch.prim.ListConstruct %c4, %c12 : {pair}
    %d = torch.prim.ListConstruct %m2, %m1 : {pair}
    %a = torch.aten.fft_rfft2 %x, %s, %d, %norm : $x, {ints}, {ints}, !torch.str -> {z}
    %p = torch.aten.view_as_real %a : {z} -> $p
    %b = torch.aten.view_as_complex %p : $p -> {z}
    %y = torch.aten.fft_irfftn %b, %none, %none, %norm
        : {z}, !torch.none, !torch.none, !torch.str -> $y
    %c = torch.aten.fft_ifft %b, %c12, %m2, %norm
        : {z}, !torch.int, !torch.int, !torch.str -> {long}
    %i = torch.aten.imag %c : {long} -> $i
    """
    check_body(body, {"x": x}, expected, spell=torch_type_of)
