"""What a module says about itself for the tools. Loading reads none of it."""

from __future__ import annotations

import json
import zlib
from typing import Any, Literal, TypeAlias, TypedDict

import msgspec

from tilefit.artifact.choices import Choices
from tilefit.artifact.contents import Contents
from tilefit.errors import Error
from tilefit.files.typed import NonsenseError, expect, shown
from tilefit.wording import printable, reason

# Why each kernel has its plan; what flows between the launches; each kernel as a model.
Topic: TypeAlias = Literal["choices", "dataflow", "models"]

_LONGEST_NOTE = 256 << 20  # that of a model of 100,000 ops has a few million bytes


class _Dataflow(TypedDict):
    inputs: list[int]
    outputs: list[int]
    launches: list[tuple[str, list[tuple[str, int | str]], list[int]]]
    tensors: list[tuple[str, int, Literal["input", "output", "weights", "arena"], int | None]]
    blocks: list[tuple[int, int, int, int]]


_TYPES = {"choices": Choices, "dataflow": list[_Dataflow], "models": dict[str, str]}


def encode_note(note: object) -> bytes:
    return zlib.compress(json.dumps(note, separators=(",", ":")).encode(), 1)


def read_note(contents: Contents, topic: Topic) -> Any:
    try:
        note = _parse(contents.notes.get(topic, b""), _TYPES[topic])
        if topic == "dataflow":
            _check_dataflow(note, contents)
            return note  # a page sets it as text
        if topic == "models":
            return {k: "\n".join(map(printable, text.split("\n"))) for k, text in note.items()}
        for choice in note["kernels"].values():
            has_rival = choice["chosen"]["cycles"] is not None and choice["runners_up"]
            expect(choice["reason"] != "cycles" or has_rival, "a plan wins by cycles against none")
        return shown(note)
    except (NonsenseError, RecursionError) as error:
        problem = "it is nested too deeply" if isinstance(error, RecursionError) else error
        raise Error(f"the module's note on {topic} makes no sense: {problem}") from None


def _parse(packed: bytes, type_: Any) -> Any:
    expect(packed, "it is missing")
    try:
        return msgspec.convert(
            json.loads(zlib.decompressobj().decompress(packed, _LONGEST_NOTE)), type_
        )
    except msgspec.ValidationError as error:
        raise NonsenseError(reason(error)) from None
    except (ValueError, zlib.error):
        raise NonsenseError("it is too long, or is not compressed JSON") from None


def _check_dataflow(graphs: list[_Dataflow], contents: Contents) -> None:
    entries, kernels = contents.header.entries, {k.name: k for k in contents.header.kernels}
    expect(len(graphs) == len(entries), "it has other graphs than the header")
    for graph, entry in zip(graphs, entries, strict=True):
        counts = len(graph["inputs"]), len(graph["outputs"])
        expect(counts == (entry.input_count, len(entry.outputs)), "a graph has other operands")
        tensors, used = graph["tensors"], [*graph["inputs"], *graph["outputs"]]
        used += [number for *_, numbers in graph["launches"] for number in numbers]
        expect(all(0 <= number < len(tensors) for number in used), "a tensor is unknown")
        for kernel, _, numbers in graph["launches"]:
            count = kernels[kernel].results if kernel in kernels else 0
            regions = [tensors[number][2] for number in numbers[:count]]
            writes = 0 < len(regions) == count and {"arena", "output"}.issuperset(regions)
            expect(writes, "a launch has no kernel, or no result")
        filled = {block for *_, block in tensors}
        expect(filled.issuperset(range(len(graph["blocks"]))), "a block holds no tensor")
