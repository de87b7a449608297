"""What `inspect` says of budgets and choices, against what other limits really choose."""

import json
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest

import tilefit
from support.messages import assert_mentions
from support.models import Net, compile_for, kernels, optimized
from tilefit.backends.spirv import codegen
from tilefit.cli import main as cli
from tilefit.cli.inspect_kernel import choice_as_json
from tilefit.compiler.chooser import Chooser
from tilefit.compiler.options import resolve_target
from tilefit.schedule.nest import flatten
from tilefit.schedule.plan import Candidate
from tilefit.schedule.planner import planner_for
from tilefit.targets.cpu import TARGETS


def product(dtype=np.float32):
    net = Net()
    return net.model(net.MatMul(net.input("x", (1024, 256), dtype), np.ones((256, 1024), dtype)))


def attention():
    net = Net()
    q, k, v = (net.input(name, (16, 256, 32)) for name in "qkv")
    return net.model(net.MatMul(net.Softmax(net.MatMul(q, net.Transpose(k, perm=[0, 2, 1]))), v))


def transpose():
    net = Net()
    return net.model(net.Transpose(net.input("x", (512, 512))))


def softmax():
    net = Net()
    return net.model(net.Softmax(net.input("x", (64, 4096))))


def convolution():
    net = Net()
    return net.model(net.Conv(net.input("x", (1, 128, 28, 28)), net.weights(64, 128, 3, 3)))


def report(module, family=""):
    kernel = [k for k in kernels(module) if k.name.startswith(family)][-1]
    return choice_as_json(module._contents, kernel)


def choice(model, target, **limits):
    return report(tilefit.compile(model, target, limits=limits))["choice"]


def named(found):
    return {option["plan"]: option for option in (*found["too_large"], *found["dropped"])}


@pytest.mark.parametrize(
    ("make", "target", "limit", "small", "larger"),
    [
        (product, "vulkan:rdna3", "shared", 0, (4096, 32768, 65536)),
        (product, "rocm:gfx942", "shared", 4096, (65536,)),
        (product, "vulkan:ampere", "registers", 64, (100, 200)),
        (product, "vulkan:rdna3", "threads", 32, (1024,)),
        (attention, "vulkan:ampere", "shared", 4096, (16384, 49152)),
        (transpose, "vulkan:rdna3", "shared", 0, (512, 4096, 32768)),
        (transpose, "vulkan:rdna3", "shared", 4096, (32768,)),
        (softmax, "vulkan:rdna3", "shared", 0, (32768,)),
    ],
)
def test_the_plan_of_a_larger_limit_is_named(make, target, limit, small, larger):
    model = make()
    better = named(choice(model, target, **{limit: small}))
    for value in larger:
        roomy = report(tilefit.compile(model, target, limits={limit: value}))
        (over,) = (
            x for x in better[roomy["choice"]["chosen"]["plan"]]["over"] if x["budget"] == limit
        )
        assert over["limit"] == small < over["need"] <= value
        if limit != "registers":  # a guess; and shared buffers are declared in steps of 64 bytes
            assert 0 <= over["need"] - roomy["budgets"][limit]["used"] < 256


@pytest.mark.slow
def test_the_flags_that_are_given_do_choose_the_plan():
    model, limits = product(np.float16), {"shared": 4096, "registers": 64}
    options = choice(model, "vulkan:ampere", **limits)["too_large"]
    admitted = [x for x in options if all(over["flag"] for over in x["over"])]
    assert len(admitted) > 2
    for option in admitted[::2]:
        flags = {over["budget"]: int(over["flag"].partition("=")[2]) for over in option["over"]}
        assert choice(model, "vulkan:ampere", **limits | flags)["chosen"]["plan"] == option["plan"]


def test_matrix_instructions_are_named_where_the_subgroup_rules_them_out():
    model = product(np.float16)
    roomy = choice(model, "vulkan:ampere")["chosen"]
    (over,) = named(choice(model, "vulkan:ampere", subgroup=1))[roomy["plan"]]["over"]
    assert (roomy["tier"], over["flag"]) == ("matrix instructions", "subgroup=32")


def test_no_flag_is_given_for_more_than_the_chip_has():
    found = report(tilefit.compile(product(), "cpu:x86-64-v3"))["choice"]
    assert found["reason"] == "cycles" and "tiles of 6x16" in found["chosen"]["plan"]
    # 8 rows by 2 vectors of sums, 2 vectors of weights and a broadcast
    expected = {"budget": "vector registers", "need": 19, "limit": 16, "chip": 16, "flag": None}
    assert found["too_large"][0]["over"] == [expected]


def test_a_winograd_plan_that_the_caches_cannot_hold_is_named():
    target = TARGETS["cpu:x86-64-v3"]
    roomy = report(compile_for(convolution(), replace(target, l2_bytes=2**17)), "contraction")
    tight = compile_for(convolution(), replace(target, l2_bytes=2**17, l3_bytes=0))
    (over,) = named(report(tight, "contraction")["choice"])[roomy["plan"]]["over"]
    assert "Winograd" in roomy["plan"]
    assert (over["budget"], over["need"], over["limit"]) == (
        "scratch",
        roomy["scratch_bytes"],
        2**17,
    )


def test_a_plan_whose_frame_is_too_large_is_named_with_its_frame():
    roomy = report(tilefit.compile(attention(), "cpu:x86-64-v3"))
    frame = roomy["stack_bytes"]
    first = choice(attention(), "cpu:x86-64-v3", stack=frame - 8)["dropped"][0]
    assert first["plan"] == roomy["plan"]
    assert [(x["need"], x["flag"]) for x in first["over"]] == [(frame, f"stack={frame}")]


def test_a_kernel_that_had_to_be_fused_less_says_so(monkeypatch):
    real = codegen.start

    def with_stack_for_each_parameter(kernel, target, dump):
        stack = 500 * len(kernel.parameters)
        return lambda: replace(real(kernel, target, dump)(), stack_bytes=stack)

    monkeypatch.setattr(codegen, "start", with_stack_for_each_parameter)
    net = Net()
    model = net.model(net.Sum(*(net.input(f"x{n}", (64,)) for n in range(5))))
    assert report(tilefit.compile(model, "vulkan:rdna3"))["less_fused"] is None
    tight = tilefit.compile(model, "vulkan:rdna3", limits={"stack": 2048})
    assert "needs 3000 bytes of stack" in report(tight)["less_fused"]


@pytest.mark.parametrize("make", [product, attention, transpose, softmax, convolution])
@pytest.mark.parametrize("name", ["cpu:x86-64-v4", "cuda:sm_80"])
def test_a_key_names_one_plan(make, name):
    target = resolve_target(name, {})
    for node in optimized(make(), target).nodes:
        plans = {}
        for each in planner_for(target).ranked(flatten(node)[0]):
            first = plans.setdefault(each.plan.key, each.plan)
            assert first == each.plan or each.tier == "plain"


def test_the_text_gives_budgets_and_remedies(tmp_path, capsys):
    def inspect(*flags):
        assert cli.main(["inspect", str(tmp_path / "m.tfit"), *flags]) == 0
        return capsys.readouterr().out

    (roomy,) = kernels(tilefit.compile(transpose(), "rocm:gfx942"))
    tilefit.compile(transpose(), "rocm:gfx942", limits={"shared": 4096}).save(tmp_path / "m.tfit")
    (kernel,) = json.loads(inspect("--json"))["kernels"]
    assert kernel["budgets"]["shared"] == {"used": kernel["shared_bytes"], "limit": 4096}
    uses = [f"{use['used']:,}/{use['limit']:,}" for use in kernel["budgets"].values()]
    assert inspect().splitlines()[-1].split()[:6] == [kernel["name"], "1", *uses]
    text = inspect("--kernel", kernel["name"])
    assert roomy.plan in text
    assert_mentions(text, "4,224 B", "shared", "128 over", "4,096")  # 32x33
    assert "--limit shared=4224 would admit it" in text


def test_every_function_of_a_module_can_be_asked_about(tmp_path, capsys):
    net = Net()
    x = net.input("x", (7, 40))
    top = net.TopK(x, [3], outputs=2)
    module = tilefit.compile(net.model(*top, net.CumSum(x, np.int64(1)), net.Softmax(x)))
    module.save(tmp_path / "m.tfit")
    for kernel in module._contents.header.kernels:
        assert cli.main(["inspect", str(tmp_path / "m.tfit"), "--kernel", kernel.name]) == 0
        assert ("only plan" in capsys.readouterr().out) == kernel.name.startswith("ordered")


def test_plans_of_one_tier_need_no_cycles():
    first, second = (Candidate(SimpleNamespace(label=x, key=x), "streams") for x in "ab")
    planner = SimpleNamespace(
        chip=TARGETS["cpu:x86-64-v3"],
        ranked=lambda _: iter([first, second]),
        beyond_limits=lambda _: (),
    )
    assert Chooser(planner, None, None).choice()["reason"] == "tier"
