"""Tuning files steer the compiler and cannot make it overflow; the tuner keeps only true wins."""

import json
import subprocess
import sys
import warnings
from itertools import count, cycle, islice
from pathlib import Path

import numpy as np
import onnx
import pytest

import tilefit
from support.gpu import assert_fits, lavapipe
from support.models import HOST, Net, as_list, assert_close, kernels, onnx_runtime, optimized
from support.quantized import MicrosoftNet
from tilefit.artifact.tuning import PlanKey, TunedKernel, Tuning, read_tuning, write_tuning
from tilefit.cli import main as cli
from tilefit.cli.inspect_kernel import choice_as_json
from tilefit.compiler.options import resolve_target
from tilefit.ir.dtypes import F32, I32
from tilefit.schedule.digest import digest
from tilefit.schedule.nest import flatten
from tilefit.schedule.planner import planner_for
from tilefit.tools.tune import deadline, search, selection

PRODUCER = f"tilefit {tilefit.__version__}"


def product(rows=70, depth=96, columns=72):
    net = Net()
    y = net.MatMul(net.input("x", (rows, depth)), net.weights(depth, columns))
    return net, net.model(net.Relu(y))


def convolution():
    net = Net()
    y = net.Conv(net.input("x", (1, 40, 15, 18)), net.weights(48, 40, 3, 3), pads=[1] * 4)
    return net, net.model(y)


def attention():
    net = Net()
    q, k, v = (net.input(name, (2, 150, 16)) for name in "qkv")
    y = net.MatMul(net.Softmax(net.MatMul(q, net.Transpose(k, perm=[0, 2, 1]))), v)
    return net, net.model(y)


def pool_and_softmax():
    net = Net()
    y = net.MaxPool(net.input("x", (1, 3, 21, 75)), kernel_shape=[3, 3], pads=[1] * 4)
    return net, net.model(y, net.Softmax(net.input("z", (5, 333))))


def nests(model, target):
    return [flatten(node)[0] for node in optimized(model, resolve_target(target, {})).nodes]


def plans_of(nest, name):
    listed = planner_for(resolve_target(name, {})).tuning_candidates(nest)
    return list({each.plan.key: each.plan for each in listed if not each.excess}.values())


@pytest.fixture
def file(tmp_path):
    """Writes a tuning file that gives each nest a plan."""

    def write(plans, target, producer=PRODUCER, l2_bytes=None):
        keys = {nest: getattr(plan, "key", plan) for nest, plan in plans.items()}
        entries = tuple(TunedKernel(digest(nest), "old_7", key) for nest, key in keys.items())
        write_tuning(Tuning(producer, target, entries, l2_bytes), tmp_path / "t.json")
        return tmp_path / "t.json"

    return write


def compiled(model, *arguments, **named):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        module = tilefit.compile(model, *arguments, **named)
    return module, [str(each.message) for each in caught]


def assert_right(module, net, model, device=None):
    inputs = net.feed()
    results = as_list(tilefit.load(module, device)(*inputs))
    assert_close(results, onnx_runtime(model, inputs), 5e-5)


@pytest.mark.parametrize(
    ("make", "least"), [(product, 12), (convolution, 20), (attention, 8), (pool_and_softmax, 4)]
)
def test_a_cpus_candidates_are_many_and_a_file_gets_them_and_they_are_right(make, least, file):
    net, model = make()
    candidates = {nest: plans_of(nest, HOST.name) for nest in nests(model, HOST.name)}
    assert max(map(len, candidates.values())) >= least
    for share in (0.1, 0.5, 0.99):
        plans = {nest: listed[int(share * len(listed))] for nest, listed in candidates.items()}
        module, problems = compiled(model, HOST.name, tuning=file(plans, HOST.name))
        assert not problems and all(kernel.tuned for kernel in kernels(module))
        assert [kernel.plan for kernel in kernels(module)] == [x.describe() for x in plans.values()]
        assert_right(module, net, model)
    report = choice_as_json(module._contents, kernels(module)[-1])
    assert report["choice"]["reason"] == "tuned"


def test_a_digest_is_of_the_computation_and_not_of_names():
    def of(first, second, op="Relu", width=8, before=0):
        net = Net()
        for _ in range(before):  # so that the ops have other names
            net.Neg(net.constant(1.0))
        x = net.input("x", (first, second, width))
        y = getattr(net, op)(net.Transpose(x, perm=[1, 0, 2]))
        return [digest(nest) for nest in nests(net.model(y), "cpu:x86-64-v3")]

    assert of("a", "b") == of("z", "c", before=2)
    assert len({*of("a", "b"), *of("a", "b", "Abs"), *of("a", "b", width=9), *of("a", 5)}) == 4


def test_a_file_of_the_first_release_still_applies(tmp_path):
    plan = "contraction: tiles of 4x24, blocks of 24x24x48"
    entry = {"digest": "165d8383a479a9cb", "name": "contraction_0", "plan": plan}
    head = {"format": "tilefit tuning", "version": 1, "producer": "tilefit 0.0.1"}
    (tmp_path / "t").write_text(json.dumps(head | {"target": "cpu:x86-64-v3", "kernels": [entry]}))
    module, (problem,) = compiled(product()[1], "cpu:x86-64-v3", tuning=tmp_path / "t")
    assert "tuned by 'tilefit 0.0.1'" in problem and "kept for contraction_0" in problem
    assert [(kernel.plan, kernel.tuned) for kernel in kernels(module)] == [(plan, True)]


@pytest.mark.parametrize("name", ["cpu:x86-64-v3", "cuda:sm_80"])
@pytest.mark.parametrize("make", [product, convolution, attention, pool_and_softmax])
def test_the_first_versions_sentences_name_the_same_plans(make, name, tmp_path):
    planner = planner_for(resolve_target(name, {}))
    for nest in nests(make()[1], name):
        plans = [each.plan for each in planner.search_space(nest)]
        plans = [*plans[:: len(plans) // 40 + 1], plans[-1]]
        listed = [{"digest": str(n), "name": "", "plan": x.label} for n, x in enumerate(plans)]
        (tmp_path / "t").write_text(f'{HEAD} "version": 1, "kernels": {json.dumps(listed)}}}')
        assert [x.plan for x in read_tuning(tmp_path / "t").kernels] == [x.key for x in plans]


def test_a_plan_from_a_machine_with_other_caches_is_found(file):
    _, model = product(64, 6000, 64)
    (nest,), target = nests(model, "cpu:x86-64-v3"), resolve_target("cpu:x86-64-v3", {})
    own = {each.plan.key for each in planner_for(target).search_space(nest)}
    plan = next(
        x.plan
        for x in planner_for(target, l2_bytes=1280 * 1024).search_space(nest)
        if x.plan.key not in own and not x.excess
    )
    tuning = file({nest: plan}, target.name, l2_bytes=1280 * 1024)
    assert kernels(tilefit.compile(model, target.name, tuning=tuning))[0].plan == plan.describe()


@pytest.mark.parametrize(
    ("limits", "words"), [({"shared": 1024}, "B of shared memory"), ({"threads": 16}, "threads")]
)
def test_a_plan_for_larger_limits_is_replanned(limits, words, file):
    _, model = product()
    (nest,) = nests(model, "vulkan:rdna3")
    tuning = file({nest: plans_of(nest, "vulkan:rdna3")[0]}, "vulkan:rdna3")
    module, (problem,) = compiled(model, "vulkan:rdna3", limits=limits, tuning=tuning)
    assert "replanned contraction_0" in problem and words in problem
    assert_fits(module, "vulkan:rdna3", limits)
    untuned = tilefit.compile(model, "vulkan:rdna3", limits=limits)
    assert module._contents.objects == untuned._contents.objects


def test_each_kind_of_problem_is_one_warning(file):
    net = Net()
    model = net.model(*(net.Exp(net.input(f"x{n}", (n,))) for n in range(1, 7)))
    plans = dict.fromkeys(nests(model, "vulkan:baseline"), PlanKey("map", {"threads": 65536}))
    plans[nests(product()[1], "vulkan:baseline")[0]] = PlanKey("contraction")
    module, problems = compiled(model, "vulkan:baseline", tuning=file(plans, "cuda:\x1b[0m"))
    other_target, other_model, huge = problems
    assert "tuned for 'cuda:\\x1b[0m', not vulkan:baseline" in other_target
    assert "'old_7'" in other_model and "another model" in other_model
    assert "replanned map_0, map_1, map_2, map_3 and 2 more" in huge and "threads=65536" in huge
    assert_fits(module, "vulkan:baseline", {})


@pytest.mark.slow
def test_a_tuned_plan_whose_binary_is_over_is_replanned(file):
    net, model = attention()
    (roomy,), (nest,) = kernels(tilefit.compile(model, HOST.name)), nests(model, HOST.name)
    best = next(x.plan for x in planner_for(HOST).ranked(nest) if not x.excess)
    tuning, limit = file({nest: best}, HOST.name), roomy.stack_bytes - 8
    assert best.describe() == roomy.plan
    module, (problem,) = compiled(model, HOST.name, limits={"stack": limit}, tuning=tuning)
    assert "binary does not fit" in problem and f"8 over {limit:,}" in problem
    assert all(kernel.stack_bytes <= limit and not kernel.tuned for kernel in kernels(module))
    assert_right(module, net, model)


def test_precise_still_excludes_winograd(file):
    _, model = convolution()
    nest = next(nest for nest in nests(model, HOST.name) if nest.family == "contraction")
    tuning = file({nest: PlanKey("winograd")}, HOST.name)
    assert "Winograd" in kernels(tilefit.compile(model, HOST.name, tuning=tuning))[1].plan
    module, (problem,) = compiled(model, HOST.name, precise=True, tuning=tuning)
    assert "--precise" in problem
    assert not any("Winograd" in kernel.plan for kernel in kernels(module))


HEAD = '{"format": "tilefit tuning", "producer": "p", "target": "t", '
SECOND = HEAD + '"version": 2, "kernels": [{"digest": "d", "name": "n", "plan": '


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("", "damaged: Input data was truncated"),
        (HEAD, "damaged: Input data was truncated"),
        ("[" * 10**5, "damaged: it is nested too deeply"),
        ("[1]", "not a tuning file"),
        (HEAD + '"version": 3}', "upgrade tilefit"),
        (HEAD + '"version": true}', "got `bool`.*version"),
        (HEAD + '"version": 1, "kernels": [{"digest": "d", "name": "n"}]}', "missing.*`plan`"),
        (HEAD + '"version": 1, "kernels": [], "l2_bytes": 0}', "l2_bytes"),
        (HEAD + '"version": 2, "kernels": [], "cache": 1}', "unknown field `cache`"),
        (SECOND + '"map"}]}', "got `str`.*plan"),
        (SECOND + '{"family": "map", "parameters": {"lanes": 1.5}}}]}', "got `float`"),
        (SECOND + '{"family": ""}}, {"digest": "d", "name": "", "plan": {"family": ""}}]}', "two"),
    ],
    ids=count(),
)
def test_a_damaged_file_is_a_clear_error(text, words, tmp_path):
    (tmp_path / "t.json").write_text(text)
    with pytest.raises(tilefit.Error, match=f"t.json: .*{words}"):
        tilefit.compile(product()[1], tuning=tmp_path / "t.json")


def noisy(seconds, generator):
    return lambda: seconds * generator.uniform(0.9, 1.1)


def test_noise_seldom_wins_and_a_real_gain_does():
    generator = np.random.default_rng(0)

    def wins(candidate, *incumbents):
        samples = [noisy(seconds, generator) for seconds in incumbents]
        return sum(bool(selection.race(noisy(candidate, generator), samples)) for _ in range(300))

    assert wins(1, 1) <= 1 and wins(0.8, 1) == 300
    assert wins(0.8, 0.7, 1) == 0  # it beats the best so far, and not the planner's own
    lucky = cycle([0.5] * 4 + [1.0] * 12)
    assert selection.race(lucky.__next__, [lambda: 1.0]) is None
    often_preempted = cycle([9.0] * 15 + [1.0])
    assert selection.race(lambda: 1.0, [often_preempted.__next__]) is None


def test_results_must_agree():
    values = np.float32([100, 0.001, np.nan])
    assert selection.same_results(values + np.float32(1e-3), values, F32)
    assert not selection.same_results(values + np.float32([0, 0.1, 0]), values, F32)
    assert not selection.same_results(np.int32([10**6]), np.int32([10**6 + 1]), I32)


@pytest.fixture
def command(tmp_path, monkeypatch, capsys):
    """Each kernel gets two candidates, so that no test depends on the time."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(search, "_MOST_CANDIDATES", 2)
    onnx.save(product()[1], "m.onnx")

    def run(line, status=0):
        assert cli.main(line.split()) == status
        return "".join(capsys.readouterr())

    return run


def every_candidate_wins(candidate, incumbents):
    assert min(candidate(), *(sample() for sample in incumbents)) > 0
    return 1.0, 2.0


def entries():
    return json.loads(Path("t.json").read_text())["kernels"]


@pytest.mark.skipif(not HOST.dot, reason="this CPU has no dot instruction")
def test_a_block_contraction_is_not_timed_on_subnormals(command, monkeypatch):
    """It reads the integers that start its sums as floats."""
    net, workloads = MicrosoftNet(21), []
    weights = net.rng.integers(0, 256, (16, 2, 16), np.uint8), net.weights(16, 2)
    options = {"K": 64, "N": 16, "block_size": 32, "accuracy_level": 4}
    y = net.ms("MatMulNBits", net.input("x", (9, 64)), *weights, **options)
    onnx.save(net.model(y), "m.onnx")
    monkeypatch.setattr(search.Search, "run", lambda _, found: workloads.extend(found))
    command("tune m.onnx -o t.json --time 999")
    (workload,) = (x for x in workloads if x.nest.family == "block_contraction")
    (starts,) = (x for x in workload.operands() if x.dtype == np.int32)
    assert starts.view(np.float32).min() > 1


@pytest.mark.parametrize("device", ["cpu", "vulkan"])
def test_tune_then_compile(device, command, monkeypatch):
    """With a dynamic extent, indices that only the model can make, and a concatenation."""
    device = lavapipe() if device == "vulkan" else device
    net = Net()
    x = net.MatMul(net.input("x", ("n", 40)), net.weights(40, 24))
    index = net.Sub(net.input("ids", (9,), np.int64), np.int64(1000))
    rows = net.Gather(net.Concat(net.Exp(x), x, axis=0), index)
    model = net.model(rows, index)
    onnx.save(model, "m.onnx")
    monkeypatch.setattr(search, "race", every_candidate_wins)
    text = command(
        f"tune m.onnx -o t.json --time 999 --device {device} --input 50x40xf32=1 9xi64=1007"
    )
    assert "warning" not in text and "saves" in text
    module, problems = compiled(model, device, tuning="t.json")
    tuned = {k.name: k.plan for k in kernels(module) if k.tuned}
    assert not problems and set(tuned) == {entry["name"] for entry in entries()}
    assert all(plan in text for plan in tuned.values())
    untuned = {k.name: k.plan for k in kernels(tilefit.compile(model, device))}
    assert len(tuned) >= 3 and tuned["contraction_0"] != untuned["contraction_0"]
    inputs = [net.feed(n=6)[0], np.arange(1000, 1009)]
    assert_close(as_list(tilefit.load(module, device)(*inputs)), onnx_runtime(model, inputs))
    module.save("m.tfit")
    assert command("inspect m.tfit").count("(tuned)") == len(tuned)


def test_a_candidate_with_other_results_is_not_kept(command, monkeypatch):
    monkeypatch.setattr(search, "race", every_candidate_wins)
    monkeypatch.setattr(search, "same_results", lambda *_: False)
    assert "because its results differ" in command("tune m.onnx -o t.json --time 999")
    assert not entries()


@pytest.mark.parametrize(("stop", "status"), [(KeyboardInterrupt, 130), (deadline.OutOfTime, 0)])
def test_what_was_found_is_written_however_it_ends(stop, status, command, monkeypatch):
    outcomes = iter([(1.0, 2.0)])

    def race(candidate, incumbents):
        for outcome in islice(outcomes, 1):
            return outcome
        raise stop

    monkeypatch.setattr(search, "race", race)
    command("tune m.onnx -o t.json --time 999", status)
    (entry,) = entries()
    assert entry["measured"] == {"seconds": 1, "seconds_before": 2, "launches": 1, "rivals": 1}


@pytest.mark.slow
def test_the_limit_holds_even_if_a_driver_never_returns(command):
    script = """
import sys, threading
from tilefit.cli.main import main
from tilefit.tools.tune import tuner
tuner.Tuner.run = lambda *_: threading.Event().wait()
main(sys.argv[1:])
"""
    line = [sys.executable, "-c", script, "tune", "m.onnx", "-o", "t.json", "--time", "0.1"]
    done = subprocess.run(line, capture_output=True, text=True, timeout=120, check=True)
    assert "too short" in done.stderr and not entries()


def test_going_on_from_a_file_loses_none_of_it(command, monkeypatch):
    monkeypatch.setattr(search, "race", every_candidate_wins)
    command("tune m.onnx -o t.json --time 999")
    (plan,) = (entry["plan"] for entry in entries())
    monkeypatch.setattr(search, "race", lambda candidate, incumbents: None)
    for seconds in ("1e-9", "999"):
        command(f"tune m.onnx -o t.json --tuning t.json --time {seconds}")
        assert [entry["plan"] for entry in entries()] == [plan]


def test_with_no_time_the_file_is_empty_and_valid(command):
    assert "too short" in command("tune m.onnx -o t.json --time 1e-9")
    assert not entries() and command("compile m.onnx -o m.tfit --tuning t.json") == ""


def test_what_cannot_be_measured_is_refused(command):
    foreign = "cpu:aarch64" if HOST.architecture == "x86_64" else "cpu:x86-64-v3"
    onnx.save(product("n")[1], "dynamic.onnx")
    for line, words in (
        ("m.onnx --device simulator --target vulkan:rdna3", "real device"),
        (f"m.onnx --target {foreign}", f"cannot run {foreign}"),
        ("m.onnx --time nan", "number of seconds"),
        ("m.tfit", "needs the source model"),
        ("dynamic.onnx", "--shape x="),
        ("m.onnx -o missing/t.json", "cannot write"),
        ("m.onnx -o m.onnx", "would overwrite the model"),
    ):
        assert words in command(f"tune -o t.json {line}", 2)
    assert not Path("t.json").exists()
