"""Uses every part of the Vulkan driver. A test runs it under Khronos's validation layers."""

import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import tilefit
from support.models import Net
from support.vulkan_mock import OLD_PHONE, intercept, pretend
from tilefit.runtime.vulkan import batches, context, memory, physical


def as_version_1_1(real, about, *rest):
    """The layers then hold us to that version's rules."""
    about.pApplicationInfo.apiVersion = physical.V1_1
    return real(about, *rest)


def work(device, dtype):
    net = Net()
    x, rows = net.input("x", ("n", 64), dtype), net.input("rows", (3,), np.int32)
    weights = (net.rng.standard_normal((64, 64)) / 8).astype(dtype)
    shares = net.Softmax(net.MatMul(x, weights))
    model = net.model(shares, net.Gather(shares, rows))
    module = tilefit.compile(model, device, limits={"binding": 1 << 16})
    function = tilefit.load(module, device, keep_on_device=True)

    def call(count):
        values = np.random.default_rng(count).standard_normal((count, 64)).astype(dtype)
        powers = np.exp(values.astype(np.float64) @ weights)
        expected = powers / powers.sum(1, keepdims=True)
        whole, some = function(values, np.int32([2, 0, 1]))
        np.testing.assert_allclose(whole.numpy(), expected, atol=1e-3)
        np.testing.assert_allclose(some.numpy(), expected[[2, 0, 1]], atol=1e-3)
        return whole

    with ThreadPoolExecutor(2) as pool:
        *_, last = pool.map(call, [3, 3, 3, 600])
    with pytest.raises(tilefit.Error, match="Gather"):
        function(last, np.int32([0, 600, 0]))


LOOP = """
util.global private mutable @rows : tensor<?x4xi32>
func.func @main(%n: index, %x: tensor<1x4xi32>) -> tensor<?x4xi32> {
  %c0 = arith.constant 0 : index
  %c1 = arith.constant 1 : index
  %old = util.global.load @rows : tensor<?x4xi32>
  %r:2 = scf.for %i = %c0 to %n step %c1 iter_args(%a = %x, %b = %x)
      -> (tensor<1x4xi32>, tensor<1x4xi32>) {
    %sum = arith.addi %a, %b : tensor<1x4xi32>
    scf.yield %sum, %b : tensor<1x4xi32>, tensor<1x4xi32>
  }
  %new = tensor.concat dim(0) %old, %r#0 : (tensor<?x4xi32>, tensor<1x4xi32>) -> tensor<?x4xi32>
  util.global.store %new, @rows : tensor<?x4xi32>
  return %new : tensor<?x4xi32>
}"""


def queue_up(device):
    """One recording is in a batch many times, and each session has work in flight."""
    model = tilefit.load(tilefit.compile(LOOP, device), device)

    def talk(step):
        session, x = model.session(), np.full((1, 4), step, np.int32)
        session(3, x)
        assert session(150, x)[:, 0].tolist() == [4 * step, 151 * step]

    with ThreadPoolExecutor(2) as pool:
        list(pool.map(talk, [1, 2]))


def main(device, variant):
    patch = pytest.MonkeyPatch()
    patch.setattr(memory, "STAGING_BYTES", 1 << 16)
    if variant in ("version-1.1", "old-phone"):
        intercept(patch, CreateInstance=as_version_1_1)
        pretend(
            patch,
            **OLD_PHONE
            if variant == "old-phone"
            else {"properties": {"apiVersion": physical.V1_1}},
        )
    elif variant == "in-parts":
        patch.setitem(batches.BUDGETS, "CPU", batches.Budget(1 << 20, 1))
    elif variant == "no-barriers":
        patch.setattr(context.Commands, "barrier", lambda self, for_host=False: None)
    work(device, np.float16 if variant in ("plain", "version-1.1") else np.float32)
    queue_up(device)


if __name__ == "__main__":
    main(*sys.argv[1:])
