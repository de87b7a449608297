"""What a source model says about itself. No computation depends on it."""

from __future__ import annotations

from msgspec import Struct


class Declared(Struct, frozen=True):
    """An input or a result in the source's own words."""

    name: str
    type: str  # such as `tensor(float)`
    extents: tuple[int | str | None, ...] | None  # None if it has no rank


class Description(Struct, frozen=True, omit_defaults=True):
    metadata: dict[str, str] = {}
    producer: str = ""
    domain: str = ""
    version: int | None = None
    about: str = ""
    graph_name: str = ""
    about_graph: str = ""
    inputs: tuple[Declared, ...] = ()
    results: tuple[Declared, ...] = ()
    overridable: tuple[Declared, ...] = ()  # further inputs, which have defaults
    module_name: str = ""  # as in MLIR's `module @name`
