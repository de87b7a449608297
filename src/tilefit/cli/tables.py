"""Tables for the terminal."""

from __future__ import annotations

import sys
from collections.abc import Iterable, Sequence


def print_table(
    columns: Sequence[str], rows: Iterable[Sequence[str | int]], numeric: Sequence[str] = ()
) -> None:
    """Numbers are set right. Text is never read as markup, and wraps only on a terminal."""
    from rich.console import Console
    from rich.table import Table
    from rich.text import Text

    table, listed = Table(box=None, pad_edge=False), list(rows)
    for position, name in enumerate(columns):
        is_number = name in numeric or any(isinstance(row[position], int) for row in listed)
        table.add_column(name, justify="right" if is_number else "left", overflow="fold")
    for row in listed:
        table.add_row(*(Text(f"{cell:,}" if isinstance(cell, int) else cell) for cell in row))
    console = Console(width=None if sys.stdout.isatty() else 1000)
    with console.capture() as captured:
        console.print(table)
    print("\n".join(line.rstrip() for line in captured.get().splitlines()))
