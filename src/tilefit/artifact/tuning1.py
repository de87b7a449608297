"""Reads a tuning file of version 1, and gives today's records.

That version named a plan by the sentence that `inspect` printed for it. Its digests are today's.
"""

from __future__ import annotations

import re
from typing import Any

import msgspec

_TILES = "tiles of {tile_rows}x{tile_columns}"
_BLOCKS = f"{_TILES}, blocks of {{task_rows}}x{{task_columns}}x{{depth}}"
_STAGES = "{stages} (?:asynchronous )?stages?"
_TILING = (
    "(?:{threads} threads of {thread_rows}x{thread_columns} accumulators"
    "|{subgroups} subgroups of {subgroup_rows}x{subgroup_columns} by (?P<instruction>[^,]+))"
)
# Regular expressions, in which {name} is a number and {name?text} tells whether the text is there.
_SENTENCES = (
    ("map", f"map: {_TILES}, tasks of {{task_rows}}x{{task_columns}}{{unrolled?, unrolled}}"),
    ("map", "map: {threads} threads, {lanes} elements each"),
    ("transpose", r"transpose: {side}x\d+ tiles, {threads} threads"),
    ("row", r"row: \d+ reductions, {unroll}x{lanes} lanes"),
    ("row", r"row: \d+ reductions, {rows} rows of {row_threads} threads, vectors of {lanes}"),
    ("contraction", rf"contraction: {_BLOCKS}(?:, staged)?(?:, narrow weights)?(?:, dots of \d)?"),
    ("winograd", rf"contraction: Winograd {{patch}}x\d in \d+ products, {_BLOCKS}"),
    ("contraction", f"contraction: {{rows}}x{{columns}}x{{depth}} tiles, {_STAGES}, {_TILING}"),
    ("contraction", f"contraction: {{rows}}x{{columns}} tiles, not staged, {_TILING}"),
    (
        "attention",
        "attention: tiles of {tile_keys} and {tile_columns} by {queries}, blocks of {keys} keys",
    ),
    (
        "attention",
        "attention: {queries} queries x {keys} keys, {columns} columns, steps of {head_step} and "
        f"{{key_step}}, {_STAGES}, {_TILING}{{keeps_queries?, queries kept}}",
    ),
    (
        "attention",
        "attention: not staged, {query_threads} threads of {thread_columns} columns for a query",
    ),
    ("ordered", "ordered: (?:{lanes} lanes across the order|a thread for each line)"),
    ("sort", "sort: (?:a heap in each result row|a thread and a heap for each row)"),
)
_FLAG, _NUMBER = re.compile(r"\{(\w+)\?(.*?)\}"), re.compile(r"\{(\w+)\}")


class _Entry(msgspec.Struct):
    digest: str
    name: str
    plan: str


class _File(msgspec.Struct):
    producer: str
    target: str
    kernels: list[_Entry]
    l2_bytes: Any = None


def upgraded(data: dict[str, Any]) -> dict[str, Any]:
    file = msgspec.convert(data, _File)
    kernels = [{"digest": x.digest, "name": x.name, "plan": _plan(x.plan)} for x in file.kernels]
    return msgspec.structs.asdict(file) | {"kernels": kernels}


def _plan(label: str) -> dict[str, Any]:
    """A sentence that names no plan becomes a family that does not exist."""
    sentence = label.removesuffix(" (fallback)")
    for family, form in _SENTENCES:
        pattern = _NUMBER.sub(r"(?P<\1>[0-9]{1,9})", _FLAG.sub(r"(?P<\1>\2)?", form))
        if match := re.fullmatch(pattern, sentence):
            found = {name: text for name, text in match.groupdict().items() if text}
            parameters = {
                n: int(x) if x.isdecimal() and len(x) < 10 else x for n, x in found.items()
            }
            parameters |= {name: int(name in found) for name, _ in _FLAG.findall(form)}
            return {"family": family, "parameters": parameters, "fallback": sentence != label}
    return {"family": label}
