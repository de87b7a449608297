"""All that a user says about one compilation."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path

from tilefit.frontends.options import ImportOptions


@dataclass(frozen=True)
class Request:
    source: object  # a path, MLIR text, bytes or an onnx.ModelProto
    target: str = "cpu"
    limits: Mapping[str, int] = field(default_factory=dict)
    options: ImportOptions = field(default_factory=ImportOptions)
    precise: bool = False
    tuning: Path | None = None
