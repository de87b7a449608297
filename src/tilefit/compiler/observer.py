"""What a compilation tells the outside as it goes: its progress, and its IR if that is wanted."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from tilefit.files.atomic import make_folder, write_atomically
from tilefit.files.ledger import will_write_matches

_DUMPED = ("functions.txt", "graph[0-9]*/*.txt", "kernels/*_[0-9]*.*")


def will_dump(folder: Path | None) -> None:
    if folder:
        will_write_matches(folder, _DUMPED)


@dataclass(frozen=True)
class Observer:
    progress: Callable[[str, float], None] = lambda step, fraction: None
    dump_folder: Path | None = None

    def within(self, folder: str, start: float, share: float) -> Observer:
        """For a part of the work: its IR goes in a folder, and its progress counts as a share."""
        return Observer(
            lambda step, fraction: self.progress(step, start + share * fraction),
            self.dump_folder and self.dump_folder / folder,
        )

    def dump(self, name: str, text: Callable[[], str]) -> None:
        if self.dump_folder is None:
            return
        path = self.dump_folder / name
        make_folder(path.parent)
        write_atomically(path, [text().encode()], again=True)  # a kernel may take another plan
