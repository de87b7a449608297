"""Each kernel's files, for `--iree-hal-dump-executable-*-to`, under names like IREE's."""

from __future__ import annotations

import os
from contextlib import suppress
from pathlib import Path

from tilefit.artifact.contents import Contents
from tilefit.compiler.observer import will_dump
from tilefit.errors import Error
from tilefit.files.atomic import make_folder, write_atomically
from tilefit.files.ledger import will_write
from tilefit.iree import streams
from tilefit.iree.compile_flags import DUMPS, dump_flag
from tilefit.iree.flags import Given
from tilefit.wording import reason

_MODEL_NAMES = {
    "sources": "module_{}.mlir",
    "configurations": "configured_module_{}.mlir",
    "benchmarks": "module_{}_benchmark.mlir",
}


def dump_folders(given: Given) -> dict[str, Path]:
    """By kind of file. They are made now, so that a bad one does not cost a compilation."""
    default = given.text(dump_flag("files"))
    named = {kind: given.text(dump_flag(kind), default) for kind in DUMPS if kind != "files"}
    if streams.STANDARD in named.values():
        raise Error(f"--{dump_flag('*')} needs a folder, since each kernel gets a file")
    spellings: dict[str, Path] = {}  # one for each folder
    folders = {
        kind: spellings.setdefault(os.path.realpath(name), Path(name))
        for kind, name in named.items()
        if name
    }
    will_dump(folders.get("intermediates"))
    for folder in folders.values():
        make_folder(folder)
    return folders


def dump_executables(contents: Contents, folders: dict[str, Path]) -> None:
    files: dict[Path, bytes] = {}
    if "binaries" in folders:
        for name, content in contents.objects.items():
            files[folders["binaries"] / f"module_{name}"] = content
    for kind in folders.keys() & _MODEL_NAMES:
        from tilefit.tools.kernel_model import kernel_model

        for kernel in (kernel for kernel in contents.header.kernels if kernel.launches):
            plan = (
                f"// On {contents.header.target}: {kernel.plan}\n"
                if kind == "configurations"
                else ""
            )
            path = folders[kind] / _MODEL_NAMES[kind].format(kernel.name)
            files[path] = (plan + kernel_model(contents, kernel)).encode()
    folder = folders.get("intermediates")
    moves = _names_like_iree(contents, folder) if folder else {}
    will_write(*files | moves)  # PTX is both a binary and an intermediate
    if folder:
        _move(moves, folder)
    for path, content in files.items():
        write_atomically(path, [content])


def _names_like_iree(contents: Contents, folder: Path) -> dict[Path, Path]:
    """Scripts look for `FOLDER/*.ll`, and the compiler has left those in a folder of their own."""
    names = {kernel.name for kernel in contents.header.kernels}
    paths = (path for path in folder.glob("kernels/*") if path.name.partition(".")[0] in names)
    return {folder / f"module_{path.name}": path for path in paths}


def _move(moves: dict[Path, Path], folder: Path) -> None:
    try:
        for new, old in moves.items():
            old.replace(new)
    except OSError as error:
        raise Error(f"{folder}: cannot write there: {reason(error)}") from None
    with suppress(OSError):  # it may hold the user's own files
        (folder / "kernels").rmdir()
