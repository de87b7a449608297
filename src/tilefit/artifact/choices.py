"""The note that says why each kernel has its plan. docs/reference/formats.md has its keys."""

from __future__ import annotations

from typing import Literal, NotRequired, TypeAlias, TypedDict

Reason: TypeAlias = Literal["cycles", "tier", "only", "tuned"]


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
