"""What a module says about itself for the tools. Loading reads none of it."""

from __future__ import annotations

import zlib
from typing import Any, Literal, NotRequired, TypeAlias, TypedDict

import msgspec

from tilefit.artifact.contents import Contents
from tilefit.errors import BAD_DATA, Error, expect
from tilefit.ir.description import Description
from tilefit.wording import all_printable, printable, reason

# Why each kernel has its plan; what flows between the launches; each kernel as a model.
Topic: TypeAlias = Literal["choices", "dataflow", "models"]
Reason: TypeAlias = Literal["cycles", "tier", "only", "tuned"]

_LONGEST_NOTE = 256 << 20  # that of a model of 100,000 ops has a few million bytes


class Over(TypedDict):
    budget: str
    need: int
    limit: int
    chip: int | None  # the target's own limit, where the need is over that too
    flag: str | None  # the value for --limit that admits the plan


class Option(TypedDict):
    plan: str
    tier: str
    cycles: int | None
    over: list[Over]


class Choice(TypedDict):
    reason: Reason
    chosen: Option
    runners_up: list[Option]
    too_large: list[Option]
    dropped: list[Option]
    passed_over: int
    less_fused: NotRequired[str]  # what did not fit, if this kernel is a part of it


class Choices(TypedDict):
    """Why each kernel has its plan."""

    kernels: dict[str, Choice]
    less_fused: str | None  # the same for all kernels, in modules of format 1


_UNITS = {
    "shared": "B of shared memory",
    "scratch": "B of scratch",
    "stack": "B of stack",
    "spills": "B of spills",
    "subgroup": "threads in a subgroup",
    "register file": "registers for its workgroup",
}


def excess_text(budget: str, need: int, limit: int) -> str:
    amount = f"{need:,} {_UNITS.get(budget, budget)}"
    return amount if budget == "spills" else f"{amount}, {need - limit:,} over {limit:,}"


class _Dataflow(TypedDict):
    inputs: list[int]
    outputs: list[int]
    launches: list[tuple[str, list[tuple[str, int | str]], list[int]]]
    tensors: list[tuple[str, int, Literal["input", "output", "weights", "arena"], int | None]]
    blocks: list[tuple[int, int, int, int]]


_TYPES = {"choices": Choices, "dataflow": list[_Dataflow], "models": dict[str, str]}


def encode_note(note: object) -> bytes:
    return zlib.compress(msgspec.json.encode(note), 1)


def read_note(contents: Contents, topic: Topic) -> Any:
    try:
        expect(topic in contents.notes, "it is missing")
        note = _decode(contents, topic, _TYPES[topic])
        if topic == "dataflow":
            _check_dataflow(note, contents)
            return note  # a page sets it as text
        if topic == "models":
            return {k: "\n".join(map(printable, model.split("\n"))) for k, model in note.items()}
        for choice in note["kernels"].values():
            has_runner_up = choice["chosen"]["cycles"] is not None and choice["runners_up"]
            expect(
                choice["reason"] != "cycles" or has_runner_up, "a plan wins by cycles against none"
            )
        return all_printable(note)
    except (*BAD_DATA, zlib.error) as error:
        raise Error(f"the module's note on {topic} makes no sense: {reason(error)}") from None


def read_description(contents: Contents) -> Description:
    """It is empty if the source had none, or the module is from an earlier release."""
    try:
        has_one = "description" in contents.notes
        return _decode(contents, "description", Description) if has_one else Description()
    except (*BAD_DATA, zlib.error) as error:
        raise Error(f"the module's description makes no sense: {reason(error)}") from None


def _decode(contents: Contents, topic: str, type_: Any) -> Any:
    text = zlib.decompressobj().decompress(contents.notes[topic], _LONGEST_NOTE)
    return msgspec.json.decode(text, type=type_)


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
