"""What all GPU devices share: memory, recordings, faults, control flow and the check at load."""

import gc
import os
import re
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np
import pytest

import tilefit
from support.gpu import lavapipe
from support.messages import assert_mentions
from support.models import Net, assert_close, kernels, onnx_runtime
from tilefit.runtime import devices
from tilefit.runtime.gpu.allocator import Allocator
from tilefit.runtime.gpu.device import OutOfMemoryError
from tilefit.runtime.simulator.device import SimulatorDevice
from tilefit.targets.gpu import TARGETS

TARGET = "vulkan:lavapipe"


class Watched(SimulatorDevice):
    """Counts what it is asked to do, and has only so much memory."""

    name, capacity = "the card", 1 << 30

    def __init__(self, target=TARGETS[TARGET]):
        super().__init__(target)
        self.live, self.counts, self.downloads = set(), Counter(), []

    @property
    def used(self):
        return sum(memory.size for memory in self.live)

    def offers(self, feature):
        matrices = [matrix.name for matrix in self.target.matrices]
        shuffle = ["shuffle"] * (self.target.subgroup > 1)
        return feature in ("paging", *shuffle, *matrices) or super().offers(feature)

    def allocate(self, size):
        assert size <= self.largest_allocation
        if self.used + size > self.capacity:
            raise OutOfMemoryError("the card is full")
        self.counts["allocate"] += 1
        self.live.add(memory := super().allocate(size))
        return memory

    def free(self, memory):
        self.live.remove(memory)
        super().free(memory)

    def upload(self, span, data):
        self.counts["upload"] += 1
        super().upload(span, data)

    def download(self, span, into):
        self.downloads.append(span.size)
        super().download(span, into)

    def load(self, contents):
        loaded = super().load(contents)
        record = loaded.record

        def counted(runs, fault):
            assert all(run.groups >= 1 for run in runs)
            self.counts["record"] += 1
            recording = record(runs, fault)
            recording.release = lambda: self.counts.update(["release"])
            return recording

        loaded.record = counted
        return loaded


@pytest.fixture
def card(monkeypatch):
    """Stands in for every GPU."""
    device = Watched()
    monkeypatch.setattr(devices, "open_device", lambda name: device)
    return device


@pytest.fixture(params=["simulator", "lavapipe"])
def device(request):
    return lavapipe() if request.param == "lavapipe" else request.param


def layers(count=2, rows="n", width=32):
    net = Net()
    x = net.input("x", (rows, width))
    for _ in range(count):
        x = net.Tanh(net.MatMul(x, net.weights(width, width)))
    return net, net.model(x)


@pytest.fixture(scope="module")
def doubling():
    net = Net()
    return tilefit.compile(net.model(net.Mul(net.input("x", ("n",)), 2.0)), TARGET)


def test_dynamic_sizes_and_empty_ones(device):
    net, model = layers()
    function = tilefit.load(tilefit.compile(model, TARGET), device)
    for rows in (5, 0, 70, 5):
        inputs = net.feed(n=rows)
        assert_close([function(*inputs)], onnx_runtime(model, inputs))


def test_a_repeated_call_allocates_and_records_nothing(card):
    net, model = layers()
    function = tilefit.load(tilefit.compile(model, TARGET))
    for rows in (3, 9):
        function(*net.feed(n=rows))
    card.counts.clear()
    for rows in (3, 9, 9, 3):
        function(*net.feed(n=rows))
    assert card.counts == {"upload": 4}


def test_recordings_are_bounded_and_all_is_freed_without_the_collector(card, doubling):
    gc.disable()
    try:
        function = tilefit.load(doubling, keep_on_device=True)
        for size in range(1, 80):
            result = function(np.ones(size, np.float32))
        assert card.counts["record"] == 79 and card.counts["release"] == 79 - 32
        del function
        assert card.counts["release"] == 79 and len(card.live) == 1
        np.testing.assert_array_equal(result.numpy(), np.full(79, 2))
        del result
        assert not card.live
    finally:
        gc.enable()


def test_growing_sizes_do_not_pile_up():
    card = Watched()
    allocator = Allocator(card)
    for size in range(1 << 20, 16 << 20, 1 << 17):
        allocator.take(size)
        assert card.used < 4 * size


def test_small_blocks_share_allocations_and_do_not_overlap():
    card = Watched()
    allocator = Allocator(card)
    blocks = [allocator.take(size) for size in [0, 4, 100, 256] * 25]
    assert len(card.live) == 4
    assert len({(block.span.memory, block.span.offset // 256) for block in blocks}) == 100


def test_memory_that_other_models_keep_is_taken_back_when_it_runs_out():
    card = Watched()
    card.capacity = 5 << 20
    first, second = Allocator(card), Allocator(card)
    first.take(4 << 20)
    held = second.take(3 << 20)
    assert card.used == held.span.size
    with pytest.raises(tilefit.Error, match="the card is full"):
        first.take(4 << 20)


def test_weights_and_arena_are_split_over_allocations(card):
    net = Net()
    x = net.input("x", (32, 32))
    a, b, c = (net.MatMul(x, net.weights(32, 32)) for _ in range(3))
    model, inputs = net.model(net.MatMul(net.MatMul(a, b), c)), net.feed()
    module = tilefit.compile(model, TARGET)
    card.largest_allocation = 6000
    assert module._contents.header.entries[0].arena_bytes > 6000 < len(module._contents.weights)
    assert_close([tilefit.load(module)(*inputs)], onnx_runtime(model, inputs))
    card.largest_allocation = 4000
    with pytest.raises(tilefit.Error, match=r"needs 4,096 bytes, .* at most 4,000 at once"):
        tilefit.load(module)


def test_threads_share_a_model(device):
    net, model = layers()
    function = tilefit.load(tilefit.compile(model, TARGET), device)
    feeds = [net.feed(n=1 + number % 3) for number in range(24)]
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(lambda inputs: function(*inputs), feeds))
    assert_close(results, [onnx_runtime(model, inputs)[0] for inputs in feeds])


def test_a_bad_index_is_reported_once(device):
    net = Net()
    model = net.model(net.Gather(net.input("x", (3,)), net.input("i", (2,), np.int64)))
    function, x = tilefit.load(tilefit.compile(model, TARGET), device), np.float32([5, 6, 7])
    with pytest.raises(tilefit.Error) as on_cpu:
        tilefit.load(tilefit.compile(model))(x, [0, 3])
    for _ in range(2):
        with pytest.raises(tilefit.Error, match=f"^{re.escape(str(on_cpu.value))}$"):
            function(x, [0, 3])
        np.testing.assert_array_equal(function(x, [2, 0]), [7, 5])


LOOP = """
func.func @main(%x: tensor<64xf32>, %step: tensor<64xf32>, %limit: f32)
    -> (tensor<64xf32>, tensor<64xf32>) {
  %c0 = arith.constant 0 : index
  %y = scf.while (%a = %x) : (tensor<64xf32>) -> tensor<64xf32> {
    %first = tensor.extract %a[%c0] : tensor<64xf32>
    %goes_on = arith.cmpf olt, %first, %limit : f32
    scf.condition(%goes_on) %a : tensor<64xf32>
  } do {
  ^bb0(%b: tensor<64xf32>):
    %next = arith.addf %b, %step : tensor<64xf32>
    scf.yield %next : tensor<64xf32>
  }
  return %y, %step : tensor<64xf32>, tensor<64xf32>
}
"""


def test_a_loop_reads_back_only_its_condition(card):
    function = tilefit.load(tilefit.compile(LOOP, TARGET), keep_on_device=True)
    x, step = np.arange(64, dtype=np.float32), np.ones(64, np.float32)
    function(x, step, 1.0)
    card.counts.clear(), card.downloads.clear()
    y, _ = function(x, step, 20.0)
    assert card.downloads == [1] * 21
    assert card.counts["upload"] <= 4 and card.counts["record"] <= 6
    np.testing.assert_array_equal(y.numpy(), x + 20)


def test_results_never_alias_inputs(device):
    x, step = np.arange(64, dtype=np.float32), np.ones(64, np.float32)
    results = tilefit.load(tilefit.compile(LOOP, TARGET), device)(x, step, -1.0)
    for result, given in zip(results, (x, step), strict=True):
        assert type(result) is np.ndarray and not np.shares_memory(result, given)
        np.testing.assert_array_equal(result, given)


def test_results_stay_on_the_device_between_calls_and_models(card, doubling):
    first, second = (tilefit.load(doubling, keep_on_device=True) for _ in range(2))
    kept = value = second(first(np.float32([1, 2, 3])))
    card.counts.clear()
    for _ in range(10):
        value = first(value)
    assert not card.downloads and not card.counts["upload"] and card.counts["record"] <= 4
    assert isinstance(value, tilefit.DeviceArray)
    assert (value.shape, value.dtype) == ((3,), np.float32)
    assert repr(value) == "<tilefit.DeviceArray 3xf32 on the card>"
    np.testing.assert_array_equal(value.numpy(), [4096, 8192, 12288])
    np.testing.assert_array_equal(kept, [4, 8, 12])


def test_a_device_array_is_checked_and_reaches_other_devices(card, doubling):
    value = tilefit.load(doubling, keep_on_device=True)(np.float32([1, 2]))
    np.testing.assert_array_equal(tilefit.load(doubling, "simulator")(value), [4, 8])
    for shape, dtype, target in (((2,), np.int32, TARGET), ((3,), np.float32, TARGET)):
        net = Net()
        module = tilefit.compile(net.model(net.Neg(net.input("x", shape, dtype))), target)
        with pytest.raises(tilefit.Error, match=r"input 'x' must be \w+, not 2xf32"):
            tilefit.load(module)(value)
    with pytest.raises(BufferError, match="does not offer DLPack"):
        np.from_dlpack(value)


def test_a_forked_child_gets_an_error(card, doubling, monkeypatch):
    function = tilefit.load(doubling)
    with monkeypatch.context() as patch, pytest.raises(tilefit.Error, match="'spawn'"):
        patch.setattr(os, "getpid", lambda: -1)
        function(np.float32([1]))


def test_the_device_times_its_kernels(doubling):
    function = tilefit.load(doubling, lavapipe())["main"]
    readings = []
    for _ in range(2):
        function(np.ones(1000, np.float32))
        readings.append(function._module.device_seconds)
    assert 0 < readings[0] < readings[1] < 60


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("cpu", "its device is vulkan\n.*again with --target cpu"),
        ("cuda:1", "again with --target cuda"),
        ("vulkan:x", "unknown device 'vulkan:x'"),
        (0, "unknown device '0'"),
    ],
)
def test_a_device_of_the_wrong_kind(doubling, name, message):
    with pytest.raises(tilefit.Error, match=message):
        tilefit.load(doubling, name)


def product(dtype=np.float32):
    net = Net()
    a, b = net.input("a", (256, 128), dtype), net.input("b", (128, 256), dtype)
    return net, net.model(net.Softmax(net.MatMul(a, b)))


def refusal(module):
    with pytest.raises(tilefit.Error) as caught:
        tilefit.load(module)
    return str(caught.value)


def suggested(message):
    return {name: int(value) for name, value in re.findall(r"--limit (\w+)=(\d+)", message)}


def test_too_much_shared_memory_names_the_kernel_both_figures_and_the_limit(card):
    module = tilefit.compile(product()[1], TARGET)
    worst = max(kernels(module), key=lambda kernel: kernel.shared_bytes)
    card.target = replace(card.target, shared_limit=worst.shared_bytes)
    tilefit.load(module)
    card.target = replace(card.target, shared_limit=1024)
    cause, remedy = refusal(module).splitlines()
    assert_mentions(cause, worst.name, "MatMul 'n0'", f"{worst.shared_bytes:,}", "shared", "1,024")
    assert_mentions(remedy, "--limit shared=1024", "--target vulkan")


@pytest.mark.parametrize(
    ("target", "dtype", "limits"),
    [
        (TARGET, np.float32, {"shared_limit": 0, "thread_limit": 16, "binding_limit": 1 << 16}),
        (TARGET, np.float32, {"subgroup": 1, "matrices": ()}),
        ("vulkan:ampere", np.float16, {}),
        ("vulkan:rdna3", np.float16, {"shared_limit": 2048}),
    ],
)
def test_the_suggested_limits_do_fit(card, target, dtype, limits):
    card.target, (net, model) = replace(card.target, **limits), product(dtype)
    message = refusal(tilefit.compile(model, target))
    function = tilefit.load(tilefit.compile(model, target, limits=suggested(message)))
    inputs = [x / dtype(4) for x in net.feed()]
    assert_close([function(*inputs)], onnx_runtime(model, inputs), 2e-3)


@pytest.mark.parametrize(
    ("dtype", "lacks", "message"),
    [
        (np.float64, {"features": frozenset()}, "needs the feature f64"),
        (np.float16, {"matrices": ()}, "instruction cooperative.8x8x8.f16, and the card has none"),
        (np.float32, {"binding_count": 2}, "needs 3 bindings, and the card has 2"),
    ],
)
def test_what_no_limit_can_mend(card, dtype, lacks, message):
    card.target = replace(card.target, **lacks)
    text = refusal(tilefit.compile(product(dtype)[1], TARGET))
    assert message in text and text.endswith("again with --target vulkan")


def test_a_binding_of_dynamic_size_is_checked_by_the_call(card, doubling):
    card.target = replace(card.target, binding_limit=4096)
    function = tilefit.load(doubling)
    function(np.ones(1024, np.float32))
    with pytest.raises(tilefit.Error, match=r"binding of 4,112 B.*\n.*--limit binding=4096,"):
        function(np.ones(1025, np.float32))


@pytest.mark.parametrize("target", [name for name in TARGETS if name.startswith("vulkan")])
def test_a_module_for_another_target_runs_where_it_fits(target):
    net, model = layers(1, rows=40)
    inputs = net.feed()
    module = tilefit.compile(model, target, limits={"shared": 32768})
    assert_close([tilefit.load(module, lavapipe())(*inputs)], onnx_runtime(model, inputs))
