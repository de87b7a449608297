"""What a compilation tells the outside as it goes: its progress, and its IR if that is wanted."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from tilefit.artifact.atomic import make_folder, write_atomically


@dataclass(frozen=True)
class Observer:
    progress: Callable[[str, float], None] = lambda step, fraction: None
    dump_folder: Path | None = None

    def dump(self, name: str, text: Callable[[], str]) -> None:
        if self.dump_folder is None:
            return
        path = self.dump_folder / name
        make_folder(path.parent)
        write_atomically(path, [text().encode()])
