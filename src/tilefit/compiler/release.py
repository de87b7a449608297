"""Which compiler this is. The version alone is the same for every commit of a checkout."""

from __future__ import annotations

import hashlib
import os
import sys
import time
from functools import cache
from importlib.util import find_spec
from pathlib import Path

from tilefit.files.digests import Stamp
from tilefit.files.store import digest_of
from tilefit.version import IMPORTED_AT

_PACKAGE = Path(__file__).resolve().parents[1]
_LIBRARIES = ("llvmlite", "ml_dtypes", "numpy", "onnx")
_TICK_SECONDS = 0.02  # a file's time may lag the clock by this much


def _files(package: Path) -> list[str]:
    found = []
    for folder, folders, names in os.walk(package):
        folders[:] = [name for name in folders if not name.startswith((".", "__pycache__"))]
        found += [os.path.join(folder, name) for name in names if not name.startswith(".")]
    return sorted(found)


def code_digest(package: Path = _PACKAGE) -> str:
    """Of the names and contents of the package's files."""
    digest = hashlib.sha256()
    for path in _files(package):
        with open(path, "rb", buffering=0) as file:
            name, content = os.fsencode(path.removeprefix(str(package))), file.read()
        digest.update(name + hashlib.sha256(content).digest())
    return digest.hexdigest()[:16]


def has_changed() -> bool:
    """Whether the files on the disk may differ from the code that this process runs."""
    times = [os.stat(path).st_ctime for path in _files(_PACKAGE)]
    now = time.time()
    return not times or any(IMPORTED_AT - _TICK_SECONDS <= each <= now for each in times)


@cache
def identity() -> str | None:
    """Of the code that this process runs, and its libraries. None if that cannot be told."""
    libraries = [_installed_as(name) for name in _LIBRARIES]
    digest = digest_of((code_digest(), libraries, sys.version))
    return digest if all(libraries) and not has_changed() else None


def _installed_as(library: str) -> list[str]:
    """Such as `onnx-1.19.0.dist-info`. `importlib.metadata` would add 30 ms to each start."""
    spec = find_spec(library)
    names = os.listdir(Path(spec.origin).parents[1]) if spec and spec.origin else []
    return sorted(name for name in names if name.startswith(f"{library}-"))


def assemblers() -> list[Stamp]:
    """NVIDIA's, whose counts of registers steer the choice of plans."""
    from tilefit.backends.ptx import ptxas

    return [Stamp.of(os.stat(path)) for path in ptxas.installed()]
