"""`tilefit compare`, on real runs with a planted fault and on records made here."""

import json
import random

import numpy as np
import onnx
import pytest
from msgspec.structs import asdict, replace

from support.models import Net
from support.suite import X, data_set, planted, tilefit, unary
from tilefit.cli.main import main
from tilefit.suite.causes import normalized
from tilefit.suite.records import (
    Budgets,
    CompileTime,
    Latency,
    Record,
    Results,
    Settings,
    write_results,
)
from tilefit.suite.sketches import change, sketch

# In contractions, each multiply-add squares one factor and drops the other.
WRONG_KERNEL = """
import re
from tilefit.backends.llvm import workers

def assemble(triple, cpu, module, *rest, assemble=workers.assemble, **named):
    if re.search(r"define .*contraction_", module):
        module = re.sub(r"(call .*fmuladd[^(]*\\()([^,]*), ([^,]*),", r"\\1\\2, \\2,", module)
    return assemble(triple, cpu, module, *rest, **named)

workers.assemble = assemble
"""


@pytest.mark.slow
def test_a_planted_wrong_kernel_is_found(tmp_path):
    cases, generator = tmp_path / "cases", np.random.default_rng(0)
    unary(cases / "relu/model.onnx")
    data_set(cases / "relu", {"x": X}, {"y": X.clip(0)})
    for name, op in (("gemm", "Gemm"), ("matmul", "MatMul"), ("plain", "MatMul")):
        net, (x, w) = Net(), generator.integers(-4, 5, (2, 24, 24)).astype(np.float32)
        (cases / name).mkdir()
        product = getattr(net, op)(net.input("x", x.shape), w)
        onnx.save(net.model(product), cases / name / "model.onnx")
        if name != "plain":
            data_set(cases / name, {"x": x}, {"y": x @ w})
    old, new = tmp_path / "old.json", tmp_path / "new.json"
    assert tilefit("suite", cases, "-o", old)[0] == 0
    assert tilefit("suite", cases, "-o", new, env=planted(tmp_path / "site", WRONG_KERNEL))[0] == 1
    status, said = tilefit("compare", old, new)
    assert status == 1
    assert "regression: wrong results with contraction kernels: 2 cases on cpu" in said
    assert "regression: changed results: 1 case on cpu\n  plain/model.onnx: result 0" in said
    assert "fix: wrong results with contraction kernels" in tilefit("compare", new, old)[1]


BUDGETS = Budgets({}, 1, 0, None, None, None, 0, 0, 0, [], [])


def passed(name="a", seconds=1e-3, machine_speed=1.0, compile_seconds=1.0, **changes):
    jitter = random.Random(f"{name}{seconds}")
    rounds = [seconds * jitter.uniform(1, 1.1) / machine_speed for _ in range(5)]
    stick, compiling = 1e-4 / machine_speed, compile_seconds / machine_speed
    times = {
        "latency": Latency(rounds[0], 50, rounds, [stick] * 5),
        "compile": CompileTime(compiling, compiling, stick),
    }
    known = {"machine": "here", "budgets": BUDGETS, "families": ["map"], "ops": ["Add"], **times}
    return replace(Record(name, "cpu", "passed", "time", **known), **changes)


def failed(name="a", stage="compile", failure="refused", error="no"):
    return Record(name, "cpu", "failed", stage, failure, error, machine="here")


def save(path, records, threads=1):
    settings = Settings(["cpu"], None, {}, False, threads, 1, 600.0)
    write_results(path, Results("tilefit", "code", "today", "folder", settings, records))
    return str(path)


@pytest.fixture
def compare(tmp_path, capsys):
    def run(old, new, *flags, **settings):
        paths = save(tmp_path / "old.json", old), save(tmp_path / "new.json", new, **settings)
        return main(["compare", *paths, *flags]), capsys.readouterr().out

    return run


@pytest.mark.parametrize(
    ("old", "new", "finding"),
    [
        (passed(), failed(), "refused at compile"),
        (failed(stage="check"), failed(), "fails sooner or worse"),
        (failed(), failed(failure="crash"), "fails sooner or worse, crash"),
        (passed(), passed(seconds=1.5e-3), "slower:"),
        (passed(), passed(seconds=1.5e-3, machine_speed=0.5), "slower:"),
        (passed(), passed(seconds=1.5e-3, machine_speed=1.05), "slower:"),
        (passed(), passed(compile_seconds=2), "slower to compile"),
        (passed(), passed(status="compiled", latency=None), "no longer run"),
        (passed(), passed(status="ran"), "no longer checked"),
        (passed(), passed(budgets=replace(BUDGETS, fallbacks=["row"])), "row kernels fall back"),
        (passed(), passed(budgets=replace(BUDGETS, spills=["map"])), "map kernels spill"),
        (passed(), passed("b"), "vanished"),
    ],
)
def test_regressions(compare, old, new, finding):
    status, said = compare([old], [new])
    assert status == 1 and said.startswith(f"regression: {finding}") and "\n1 regression " in said
    assert compare([new], [old])[0] == (finding == "vanished")


def test_what_is_no_regression(compare):
    spike = passed()
    spike.latency.rounds[1:] = [3e-3] * 4
    for old, new in [
        (passed(), spike),
        (passed(), passed(seconds=1.1e-3)),
        (passed(), passed(machine_speed=0.5)),
        (passed(), passed(machine_speed=2)),
        (passed(), passed(machine_speed=2, latency=replace(spike.latency, yardstick=[6e-5] * 5))),
        (passed(seconds=2e-6), passed(seconds=4e-6)),
        (passed(compile_seconds=0.05), passed(compile_seconds=0.1)),
        (passed(), passed(seconds=1, machine="elsewhere")),
        (passed(), passed(seconds=1, fingerprint="a larger model")),
        (failed(), failed(error="other words")),
    ]:
        assert compare([old], [new])[0] == 0, new
    status, said = compare([passed()], [passed(seconds=1)], threads=2)
    assert status == 0 and "differ in threads" in said
    status, said = compare([failed(stage="check")], [passed(status="compiled", latency=None)])
    assert status == 0 and "0 fixes" in said


def test_many_small_cases_show_a_slower_compiler(compare):
    old, new = ([passed(f"m{n}", compile_seconds=s) for n in range(30)] for s in (0.1, 0.15))
    status, said = compare(old, new)
    assert status == 1 and "1.50x slower to compile, all over: 30 cases" in said


def test_one_fault_in_a_hundred_models_is_one_finding(compare):
    def error(n):
        place = f"net {n}.onnx: Conv 'layer/{n}'" if n % 2 else f"m{n}.mlir:{n}:3: onnx.Gemm"
        excerpt = f"\n   {n} | %{n} = op{'s' * n}\n      |  ^" * (1 - n % 2)
        return f"{place}: kernel map_{n} needs {n * 997:,} B for {'3x' * (n % 4)}f32{excerpt}"

    old = [passed(f"m{n}\x1b") for n in range(101)]
    new = [failed(f"m{n}\x1b", error=error(n) if n < 100 else "other") for n in range(101)]
    status, said = compare(old, new)
    assert status == 1 and "100 cases" in said and "2 regressions" in said
    assert len(said.splitlines()) == 6 and "\x1b" not in said
    assert "m99" in compare(old, new, "--all")[1]


def test_unsupported_ops_are_causes_of_their_own():
    message = "{}.onnx: 1 unsupported operator\n  {}: used {} at 'n'"
    same = message.format("a", "Foo", "once"), message.format("b", "Foo", "3 times, first")
    assert normalized(same[0]) == normalized(same[1])
    assert normalized(same[0]) != normalized(message.format("a", "Bar", "once"))


def test_slow_downs_are_grouped_by_what_the_others_lack(compare):
    def run(slow):
        ops = [["Add", "Erf"] if n % 10 == 0 else ["Add"] for n in range(50)]
        return [passed(f"m{n}", slow if "Erf" in o else 1e-3, ops=o) for n, o in enumerate(ops)]

    assert compare(run(1e-3), run(2e-3))[1].startswith("regression: slower with Erf: 5 cases")


def test_a_slow_down_of_everything_is_one_finding(compare):
    old, new = (
        [passed(f"m{n}", seconds, families=[f"f{n % 2}"], ops=[f"o{n % 3}"]) for n in range(12)]
        for seconds in (1e-3, 2e-3)
    )
    assert compare(old, new)[1].startswith("regression: slower, all over: 12 cases")


def test_a_sketch_sees_one_element_and_not_rounding():
    x = np.random.default_rng(0).standard_normal(10_000).astype(np.float32)
    assert change(sketch(x), sketch(x * np.float32(1 + 1e-5))) is None
    for place in range(0, x.size, 97):
        assert change(sketch(x), sketch(np.where(np.arange(x.size) == place, x + 1, x)))
    for other in (x[::-1], x.reshape(100, 100), np.where(x > 3, np.nan, x)):
        assert change(sketch(x), sketch(other))
    for edge in (np.zeros((0, 2)), np.array(True), np.array([np.inf, 1e308, -1e308])):
        json.dumps(asdict(sketch(edge)), allow_nan=False)


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ('"version": 1', '"version": 2', "upgrade tilefit"),
        ('"finished": true', '"finished": false', "unfinished"),
        ("tilefit-suite", "other", "not a result"),
        ('{"format', "\0", "not a result"),
        ("\n]}", "", "cut short"),
        ('"passed"', '"fine"', "damaged"),
        ('"case": "a", ', "", "damaged"),
        ('"calls": 50', '"calls": null', "damaged"),
        ('"cpu_seconds": 1.0', '"cpu_seconds": 0', "damaged"),
        ('"cpu_seconds": 1.0', '"cpu_seconds": NaN', "damaged"),
    ],
)
def test_bad_result_files(tmp_path, capsys, old, new, message):
    good, bad = tmp_path / "good.json", tmp_path / "bad.json"
    save(good, [passed()])
    bad.write_text(good.read_text().replace(old, new))
    assert main(["compare", str(good), str(bad)]) == 2
    said = capsys.readouterr().err
    assert message in said and "bad.json" in said
