"""What the runtime learns of this machine."""

import os
import subprocess
import sys

import pytest

from support.models import HOST
from support.processes import layer
from tilefit.runtime import host
from tilefit.system.limits import cpu_allowance, memory_allowance


def test_caches_are_the_machines_own(tmp_path):
    assert host.with_own_caches(HOST, tmp_path) == HOST
    for number, (level, size) in enumerate([("1", "48K"), ("2", "1280K"), ("3", "24576K")]):
        folder = tmp_path / f"sys/devices/system/cpu/cpu0/cache/index{number}"
        folder.mkdir(parents=True)
        (folder / "level").write_text(level + "\n")
        (folder / "size").write_text(size + "\n")
    target = host.with_own_caches(HOST, tmp_path)
    assert (target.l2_bytes, target.l3_bytes) == (1280 << 10, 24 << 20)


@pytest.mark.parametrize(
    ("files", "allowed"),
    [
        ({"cgroup": "0::/a/b", "a/b/cpu.max": "max 100000", "a/cpu.max": "350000 100000"}, 3),
        ({"cgroup": "0::/", "cpu.max": "50000 100000"}, 1),
        ({"cgroup": "0::/", "cpu.max": "max 100000"}, 16),
        (
            {
                "cgroup": "3:cpu,cpuacct:/x",
                "cpu,cpuacct/cpu.cfs_quota_us": "400000",
                "cpu,cpuacct/cpu.cfs_period_us": "100000",
            },
            4,
        ),
    ],
)
def test_a_containers_quota_limits_the_threads(files, allowed, tmp_path, monkeypatch):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(16)))
    for name, content in files.items():
        path = tmp_path / ("proc/self" if name == "cgroup" else "sys/fs/cgroup") / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(content + "\n")
    assert cpu_allowance(tmp_path) == allowed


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
    assert sum("Linux" in line and name in line for line in done.stderr.splitlines()) == 3
