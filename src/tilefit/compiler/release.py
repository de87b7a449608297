"""Which compiler this is. The version alone is the same for every commit of a checkout."""

from __future__ import annotations

import hashlib
import os
import sys
import time
from collections.abc import Collection
from importlib.util import find_spec
from operator import attrgetter
from pathlib import Path

import msgspec

from tilefit.files.digests import Stamp, can_be_remembered
from tilefit.files.store import Store, digest_of
from tilefit.version import IMPORTED_AT

_PACKAGE = Path(__file__).resolve().parents[1]
_LIBRARIES = ("llvmlite", "ml_dtypes", "numpy", "onnx")
_TICK_SECONDS = 0.02  # a file's time may lag the clock by this much

_identity: list[str | None] = []  # once it is known


def _files(folder: str | Path) -> dict[str, Stamp]:
    found: dict[str, Stamp] = {}
    entries = os.scandir(folder) if os.path.isdir(folder) else ()  # it may be in a zip file
    for entry in sorted(entries, key=attrgetter("name")):
        if not entry.name.startswith((".", "__pycache__")):
            found |= _files(entry.path) if entry.is_dir() else {entry.path: Stamp.of(entry.stat())}
    return found


def code_digest(package: Path = _PACKAGE) -> str:
    """Of the names and contents of the package's files."""
    digest = hashlib.sha256()
    for path in sorted(_files(package)):
        with open(path, "rb", buffering=0) as file:
            name, content = os.fsencode(path.removeprefix(str(package))), file.read()
        digest.update(name + hashlib.sha256(content).digest())
    return digest.hexdigest()[:16]


def has_changed() -> bool:
    """Whether the files on the disk may differ from the code that this process runs."""
    return _are_newer(_files(_PACKAGE).values())


def _are_newer(stamps: Collection[Stamp]) -> bool:
    earliest, now = (IMPORTED_AT - _TICK_SECONDS) * 1e9, time.time_ns()
    return not stamps or any(earliest <= stamp.ctime_ns <= now for stamp in stamps)


def _remembered_digest(store: Store) -> str | None:
    """Reading all the files would be a tenth of a small model's start."""
    if not (stamps := list(_files(_PACKAGE).values())):
        return None
    key = "code", hashlib.sha256(msgspec.json.encode(stamps)).hexdigest()
    with open(__file__, "rb", buffering=0) as file:
        may_remember = can_be_remembered(max(stamps, key=attrgetter("ctime_ns")), file.fileno())
    if may_remember and (known := store.recall(key)):
        return None if _are_newer(stamps) else known.decode()
    digest = code_digest()
    if has_changed():
        return None
    if may_remember:
        store.remember(key, digest.encode())
    return digest


def identity(store: Store) -> str | None:
    """Of the code that this process runs, and its libraries. None if that cannot be told."""
    if not _identity:
        code, libraries = _remembered_digest(store), [_installed_as(name) for name in _LIBRARIES]
        is_known = code and all(libraries)
        _identity.append(digest_of((code, libraries, sys.version)) if is_known else None)
    return _identity[0]


def _installed_as(library: str) -> list[str]:
    """Such as `onnx-1.19.0.dist-info`. `importlib.metadata` would add 30 ms to each start."""
    spec = find_spec(library)
    names = os.listdir(Path(spec.origin).parents[1]) if spec and spec.origin else []
    return sorted(name for name in names if name.startswith(f"{library}-"))


def assemblers() -> list[Stamp]:
    """NVIDIA's, whose counts of registers steer the choice of plans."""
    from tilefit.backends.ptx import ptxas

    return [Stamp.of(os.stat(path)) for path in ptxas.installed()]
