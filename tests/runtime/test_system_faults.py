"""Under load and faults: signals, kills, full disks, changing files, forks and long lives."""

import os
import signal
import subprocess
import sys
import textwrap
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import onnx
import pytest

import tilefit
from support.gpu import lavapipe
from support.models import Net, assert_close
from tilefit.files import reading
from tilefit.runtime.os import memory
from tilefit.runtime.os.limits import memory_allowance

PRELUDE = "import gc, os, signal, sys, time, numpy as np, tilefit\n"


def start(script, folder):
    command = [sys.executable, "-c", PRELUDE + textwrap.dedent(script)]
    pipe = subprocess.PIPE
    return subprocess.Popen(command, cwd=folder, stdout=pipe, stderr=pipe, text=True)


def finish(process, status=0):
    try:
        out, err = process.communicate(timeout=150)
    finally:
        process.kill()
    assert process.returncode == status, err
    return out.split()


def layer(path, width, value, target="cpu"):
    """Each result is `value` times the sum of its row."""
    net = Net()
    weights = np.full((width, width), value, np.float32)
    weights[0, 0] = value * (1 + 2**-20)  # or it would be stored as one number
    model = net.model(net.MatMul(net.input("x", ("n", width)), weights))
    tilefit.compile(model, target).save(path)
    return path


def is_mapped(path):
    with open("/proc/self/maps") as maps:
        return str(path) in maps.read()


@pytest.fixture(scope="module")
def large(tmp_path_factory):
    folder = tmp_path_factory.mktemp("large")
    return [layer(folder / f"{value}.tfit", 1536, value).read_bytes() for value in (1, 2)]


@pytest.mark.parametrize("way", ["leased", "small", "no lease"])
def test_a_module_overwritten_in_place_keeps_its_weights(large, way, tmp_path, monkeypatch):
    path, x = tmp_path / "m.tfit", np.ones((64, 1536), np.float32)
    path.write_bytes(large[0])
    if way == "small":
        monkeypatch.setattr(reading, "_LEAST_MAPPED", 1 << 30)
    with open(path if way == "no lease" else os.devnull, "ab"):  # a writer rules a lease out
        model = tilefit.load(path)
    assert is_mapped(path) == (way == "leased")
    is_over = threading.Event()

    def keep_calling():
        while not is_over.is_set():
            assert_close([model(x)], [x * 1536])

    with ThreadPoolExecutor(1) as thread:
        calls = thread.submit(keep_calling)
        try:
            subprocess.run(["cp", "/dev/null", path], check=True, timeout=30)
            assert_close([model(x)], [x * 1536])
            path.write_bytes(large[1])
        finally:
            is_over.set()
        calls.result()
    assert_close([model(x), tilefit.load(path)(x)], [x * 1536, x * 3072])


@pytest.mark.slow
def test_weights_that_loading_copies_are_in_memory_once(tmp_path):
    net, generator = Net(), np.random.default_rng(0)
    table, twice = (generator.standard_normal((1024, n), np.float32) for n in (24576, 1024))
    twice = net.Identity(twice)  # loading makes its second layout, in front of the others
    y = net.MatMul(net.MatMul(net.input("x", ("n", 1024)), twice), net.Transpose(twice))
    tilefit.compile(net.model(net.MatMul(y, table))).save(tmp_path / "m.tfit")
    script = """
        peak = lambda: int(open("/proc/self/status").read().split("VmHWM:")[1].split()[0]) << 10
        before = peak()
        model = tilefit.load("m.tfit")
        print(len(model._module.header.packings), peak() - before)
    """
    packings, growth = map(int, finish(start(script, tmp_path)))
    assert packings and growth < 1.5 * table.nbytes


@pytest.mark.slow
def test_a_forked_child_keeps_its_weights_once_its_parent_is_gone(large, tmp_path):
    (tmp_path / "m.tfit").write_bytes(large[0])
    script = """
        model, parent = tilefit.load("m.tfit"), os.getpid()
        if os.fork():
            os._exit(0)
        while os.getppid() == parent:
            time.sleep(0.01)
        signal.alarm(30)  # a lease that nobody gives up would hold the writer for 45 s
        open("m.tfit", "wb").close()
        print(round(model(np.ones((1, 1536), "f"))[0, 5]))
    """
    assert finish(start(script, tmp_path)) == ["1536"]


@pytest.mark.slow
@pytest.mark.parametrize(("threads", "axes"), [(1, [1]), (2, [1]), (2, [0, 1])])  # then one task
def test_ctrl_c_ends_a_long_call_and_the_model_goes_on(threads, axes, tmp_path):
    net = Net()
    x = net.input("x", ("n", 1))
    square = net.Mul(x, net.Transpose(x))
    sums = net.ReduceMax(net.Sin(square), axes=axes)
    tilefit.compile(net.model(sums)).save(tmp_path / "m.tfit")
    script = f"""
        model = tilefit.load("m.tfit", threads={threads})
        x = np.ones((3_000_000, 1), "f")  # hours of work
        try:
            print("calling", flush=True)
            model(x)
        except KeyboardInterrupt:
            print(np.allclose(model(x[:300]), np.sin(1)))
    """
    process = start(script, tmp_path)
    assert process.stdout.readline() == "calling\n"
    time.sleep(0.5)
    process.send_signal(signal.SIGINT)
    assert finish(process) == ["True"]


@pytest.mark.slow
def test_ctrl_c_ends_one_long_loop_of_small_rounds(tmp_path):
    (tmp_path / "m.mlir").write_text("""
        func.func @main(%x: tensor<f32>) -> tensor<f32> {
          %days = tensor.empty() : tensor<100000000000000xf32>
          %y = linalg.generic {
              indexing_maps = [affine_map<(i) -> (i)>, affine_map<(i) -> ()>],
              iterator_types = ["reduction"]}
              ins(%days : tensor<100000000000000xf32>) outs(%x : tensor<f32>) {
            ^bb0(%unused: f32, %last: f32):
              %next = arith.divf %last, %last : f32
              linalg.yield %next : f32
          } -> tensor<f32>
          return %y : tensor<f32>
        }""")
    script = """
        model = tilefit.load(tilefit.compile("m.mlir"))
        try:
            print("calling", flush=True)
            model(np.float32(2))
        except KeyboardInterrupt:
            print("stopped")
    """
    process = start(script, tmp_path)
    assert process.stdout.readline() == "calling\n"
    time.sleep(0.5)
    process.send_signal(signal.SIGINT)
    assert finish(process) == ["stopped"]


def test_a_loop_that_looks_out_for_ctrl_c_misses_no_round():
    net, count = Net(), 100_000_003
    numbers = net.Range(np.int64(0), net.input("n", (), np.int64), np.int64(1))
    model = tilefit.load(tilefit.compile(net.model(net.ReduceSum(numbers))))
    assert model(np.int64(count)).item() == count * (count - 1) // 2


def group_members(group):
    def group_of(entry):
        with open(f"/proc/{entry}/stat") as stat:
            state, _, _, session = stat.read().rpartition(")")[2].split()[:4]
        return state != "Z" and int(session)

    members = []
    for entry in filter(str.isdigit, os.listdir("/proc")):
        try:
            members += [entry] * (group_of(entry) == group)
        except OSError:
            continue
    return members


@pytest.mark.slow
def test_ctrl_c_ends_a_compile_and_leaves_nothing(tmp_path):
    net = Net()
    x = net.input("x", (50, 7))
    for width in range(7, 400):
        x = net.Tanh(net.MatMul(x, net.weights(width, width + 1)))
    onnx.save(net.model(x), tmp_path / "m.onnx")
    flags = "compile", "m.onnx", "-o", "m.tfit", "--dump-ir", "ir"
    with subprocess.Popen(
        [sys.executable, "-m", "tilefit", *flags],
        cwd=tmp_path,
        stderr=subprocess.PIPE,
        start_new_session=True,
    ) as process:
        while not (tmp_path / "ir/kernels").exists():
            assert process.poll() is None
            time.sleep(0.01)
        assert len(group_members(process.pid)) > 1
        os.killpg(process.pid, signal.SIGINT)
        assert (process.wait(100), process.stderr.read()) == (130, b"")
    assert sorted(os.listdir(tmp_path)) == ["ir", "m.onnx"] and not group_members(process.pid)


@pytest.mark.parametrize("fault", ["full", "killed"])
def test_a_save_that_is_cut_short_leaves_the_old_file_and_no_other(fault, tmp_path):
    old = layer(tmp_path / "m.tfit", 8, 1).read_bytes()
    layer(tmp_path / "new.tfit", 256, 2)
    script = f"""
        import resource
        from pathlib import Path
        from tilefit.artifact.file import read_module
        module = tilefit.Module(read_module(Path("new.tfit")))
        signal.signal(signal.SIGXFSZ, signal.{"SIG_IGN" if fault == "full" else "SIG_DFL"})
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, 100_000))
        try:
            module.save("m.tfit")
        except tilefit.Error as error:
            print(error)
    """
    said = finish(start(script, tmp_path), 0 if fault == "full" else -signal.SIGXFSZ)
    assert said[:3] == (["m.tfit:", "cannot", "write"] if fault == "full" else [])
    assert sorted(os.listdir(tmp_path)) == ["m.tfit", "new.tfit"]
    assert (tmp_path / "m.tfit").read_bytes() == old


def test_saving_again_keeps_a_files_permissions(tmp_path):
    layer(tmp_path / "m.tfit", 8, 1).chmod(0o600)
    assert layer(tmp_path / "m.tfit", 8, 2).stat().st_mode & 0o777 == 0o600


@pytest.mark.slow
def test_idle_workers_yield_their_cores_and_then_sleep(tmp_path):
    layer(tmp_path / "m.tfit", 256, 1)
    script = """
        import ctypes, threading
        from tilefit.runtime.os import threads
        yields, (sleep, wake, _) = [], threads.waiting_functions()
        note = ctypes.CFUNCTYPE(ctypes.c_int)(lambda: yields.append(threading.get_native_id()) or 0)
        threads.waiting_functions = lambda: (sleep, wake, ctypes.cast(note, ctypes.c_void_p).value)
        def state(thread):
            return open(f"/proc/self/task/{thread}/stat").read().rpartition(")")[2].split()[0]
        tilefit.load("m.tfit", threads=4)(np.ones((96, 256), "f"))
        for _ in range(400):
            before = len(yields)
            time.sleep(0.05)
            states = "".join(map(state, set(yields) - {threading.get_native_id()}))
            if states == "SSS" and len(yields) == before:
                print("asleep", flush=True)
                break
        os._exit(0)
    """
    assert finish(start(script, tmp_path)) == ["asleep"]


def test_a_call_does_not_wait_for_workers_that_get_no_core(tmp_path):
    layer(tmp_path / "m.tfit", 256, 1)
    script = """
        from tilefit.runtime.os import threads
        starved = []
        threads.start_thread = lambda *thread: starved.append(thread) or True
        signal.alarm(60)
        model, x = tilefit.load("m.tfit", threads=4), np.ones((96, 256), "f")
        print(all(np.allclose(model(x * n), 256 * n) for n in range(1, 4)), len(starved))
    """
    assert finish(start(script, tmp_path)) == ["True", "3"]


@pytest.mark.slow
def test_a_child_forked_amid_calls_and_compiles_can_do_both(tmp_path):
    layer(tmp_path / "m.tfit", 256, 1)
    script = """
        import threading
        model, x = tilefit.load("m.tfit", threads=2), np.ones((96, 256), "f")
        def negation(n):
            kind = f"tensor<{n}xf32>"
            text = "func.func @f(%x: T) -> T { %y = arith.negf %x : T \\n return %y : T }"
            return tilefit.load(tilefit.compile(text.replace("T", kind)))(np.ones(n, "f")).sum()
        def forever(work):
            while True:
                work()
        negation(1)
        for work in (lambda: model(x), lambda: negation(2)):
            threading.Thread(target=forever, args=(work,), daemon=True).start()
        for n in range(3, 7):
            time.sleep(0.05)
            if os.fork() == 0:
                signal.alarm(100)
                os._exit(not (np.allclose(model(x), 256) and negation(n) == -n))
            print(os.wait()[1], flush=True)
        os._exit(0)
    """
    assert finish(start(script, tmp_path)) == ["0"] * 4


@pytest.mark.slow
def test_a_child_forked_while_a_binary_is_read_back_can_compile(tmp_path):
    script = """
        import threading
        from elftools.elf.elffile import ELFFile
        text = "func.func @f(%x: T) -> T { %y = arith.negf %x : T \\n return %y : T }"
        text, inside = text.replace("T", "tensor<3xf32>"), threading.Event()
        names = vars(ELFFile)["_section_name_map"]  # a cached property
        def slowly(elf, compute=names.func):
            if not inside.is_set():
                inside.set()
                time.sleep(0.5)
            return compute(elf)
        names.func = slowly
        threading.Thread(target=tilefit.compile, args=(text,)).start()
        assert inside.wait(100)
        if (child := os.fork()) == 0:
            signal.alarm(30)
            print(tilefit.load(tilefit.compile(text))(np.ones(3, "f")).sum(), flush=True)
            os._exit(0)
        os.waitpid(child, 0)
    """
    assert finish(start(script, tmp_path)) == ["-3.0"]


@pytest.mark.slow
@pytest.mark.parametrize("device", ["cpu", "mapped", "vulkan"])
def test_memory_is_flat_over_many_calls_and_loads(device, large, tmp_path):
    calls, loads, width = {"cpu": (100_000, 1000, 16), "mapped": (100, 1000, 1536)}.get(
        device, (2000, 30, 16)
    )
    if device == "mapped":
        (tmp_path / "m.tfit").write_bytes(large[0])
    else:
        layer(tmp_path / "m.tfit", width, 1, "cpu" if device == "cpu" else "vulkan:lavapipe")
    script = f"""
        def usage():
            gc.collect()
            pages = int(open("/proc/self/statm").read().split()[1])
            counts = (len(os.listdir("/proc/self/" + each)) for each in ("fd", "task"))
            return np.array([pages * 4, *counts])
        load = lambda: tilefit.load("m.tfit", {lavapipe() if device == "vulkan" else "cpu"!r})
        model, x = load(), np.ones((7, {width}), "f")
        def work(calls, loads):
            for turn in range(calls):
                model(x[: turn % 8])
            for _ in range(loads):
                load()(x[:{int(device != "mapped")}])
        work(100, 20)
        before = usage()
        work({calls}, {loads})
        print(*usage() - before)
    """
    kibibytes, files, threads = map(int, finish(start(script, tmp_path)))
    assert kibibytes < 1024 and files == threads == 0


def test_a_result_too_large_for_memory_is_an_error(monkeypatch):
    net = Net()
    x = net.input("x", ("n", 1))
    model = tilefit.load(tilefit.compile(net.model(net.Add(x, net.Transpose(x)))))
    with pytest.raises(tilefit.Error, match="not enough memory for 4000000x4000000xf32"):
        model(np.ones((4_000_000, 1), np.float32))
    # Within a container the system would grant this, and kill the process as it fills it.
    monkeypatch.setattr(memory, "memory_allowance", lambda: 100 << 20)
    with pytest.raises(tilefit.Error, match="not enough memory for 6000x6000xf32"):
        model(np.ones((6000, 1), np.float32))
    assert model(np.ones((3, 1), np.float32)).sum() == 18


@pytest.mark.parametrize(("limit", "allowed"), [("max", 9 << 20), ("4096", 4096 + (1 << 20))])
def test_a_containers_limit_bounds_the_memory(limit, allowed, tmp_path):
    files = {
        "proc/meminfo": "MemTotal: 8192 kB\nSwapTotal: 1024 kB\n",
        "proc/self/cgroup": "0::/a/b\n",
        "sys/fs/cgroup/a/memory.max": limit,
    }
    for name, content in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(content)
    assert memory_allowance(tmp_path) == allowed


@pytest.mark.parametrize(("platform", "name"), [("darwin", "macOS"), ("win32", "Windows")])
def test_other_systems_import_the_package_and_are_refused(platform, name, tmp_path):
    layer(tmp_path / "m.tfit", 8, 1)
    script = f"""
import mmap, os, sys, concurrent.futures.thread, ctypes, random, shutil, subprocess, tempfile
import numpy, ml_dtypes
sys.platform, sys.modules["fcntl"] = {platform!r}, None
del os.register_at_fork, os.sched_getaffinity, mmap.MAP_PRIVATE, mmap.PROT_READ
from tilefit.cli.main import main
for line in ("run m.tfit", "compile m.onnx -o new.tfit", "compile m.onnx -o n --target cuda:sm_80"):
    assert main(line.split()) == 2
"""
    done = subprocess.run(
        [sys.executable, "-c", script], cwd=tmp_path, capture_output=True, text=True, check=False
    )
    assert done.returncode == 0, done.stderr
    assert done.stderr.count(f"tilefit needs a Linux system, and this is {name}") == 3
