"""Finds the cases under a folder. It opens no file, so a bad case cannot stop the search."""

from __future__ import annotations

import os
import re
from collections import deque
from dataclasses import dataclass
from pathlib import Path

from tilefit.errors import Error
from tilefit.wording import reason

CASE_FILE, FLAG_FILE = "case.json", "run_module_io_flags.txt"
DATA_SET = re.compile(r"test_data_set_(\d{1,9})")
_SUFFIXES = (".onnx", ".mlir")


@dataclass(frozen=True)
class Case:
    name: str
    folder: str  # absolute
    model: str = ""  # within the folder
    layout: str = "plain"  # or CASE_FILE, FLAG_FILE or "test_data_set"
    problem: str = ""  # why it cannot be read, if that is known already


def find_cases(root: Path) -> list[Case]:
    folder = Path(os.path.abspath(root))
    if os.path.isfile(folder):
        return [Case(folder.name, str(folder.parent), folder.name)]
    try:
        os.listdir(folder)
    except OSError as error:
        raise Error(f"{root}: {reason(error)}") from None
    cases = _walk(folder)
    if not cases:
        raise Error(f"{root}: there are no .onnx or .mlir files in or under the folder")
    return sorted(cases, key=lambda case: case.name)


def _walk(root: Path) -> list[Case]:
    """A folder is searched once. Links wait, so that it goes by its real name if it has one."""
    cases: list[Case] = []
    seen: set[Path] = set()
    waiting = deque([root])
    while waiting:
        folder = waiting.popleft()
        real = Path(os.path.realpath(folder))
        if real in seen:
            continue
        seen.add(real)
        prefix = "" if folder == root else folder.relative_to(root).as_posix()
        try:
            names = sorted(name for name in os.listdir(folder) if not name.startswith("."))
        except OSError as error:
            problem = f"cannot read the folder: {reason(error)}"
            cases.append(Case(prefix, str(folder), problem=problem))
            continue
        folders = {name for name in names if os.path.isdir(folder / name)}
        found = _cases_in(folder, prefix, names, folders)
        cases += found
        for name in sorted(folders):
            if found and DATA_SET.fullmatch(name):
                continue
            if not os.path.islink(folder / name):
                waiting.appendleft(folder / name)
            elif not real.is_relative_to(os.path.realpath(folder / name)):  # it would lead back up
                waiting.append(folder / name)
    return cases


def _cases_in(folder: Path, prefix: str, names: list[str], folders: set[str]) -> list[Case]:
    models = [name for name in names if name.lower().endswith(_SUFFIXES) and name not in folders]
    layouts = [name for name in (CASE_FILE, FLAG_FILE) if name in names]
    layouts += ["test_data_set"] * any(map(DATA_SET.fullmatch, folders))
    layout, own_name = [*layouts, "plain"][0], prefix or folder.name
    if layouts and not models:
        return [Case(own_name, str(folder), problem="the folder has no .onnx or .mlir file")]
    if layouts and len(models) == 1:
        return [Case(own_name, str(folder), models[0], layout)]
    return [Case(Path(prefix, model).as_posix(), str(folder), model, layout) for model in models]
