"""What a module says about itself for the tools. Loading reads none of it."""

from __future__ import annotations

import json
import zlib
from typing import Any, Literal, TypeAlias

from tilefit.artifact.contents import Contents
from tilefit.errors import Error, reason

# Why each kernel has its plan; what flows between the launches; each kernel as a model.
Topic: TypeAlias = Literal["choices", "dataflow", "models"]


def encode_note(note: object) -> bytes:
    return zlib.compress(json.dumps(note, separators=(",", ":")).encode(), 1)


def read_note(contents: Contents, topic: Topic) -> Any:
    try:
        return json.loads(zlib.decompress(contents.notes[topic]))
    except (KeyError, ValueError, zlib.error) as error:
        raise Error(f"the module's note on {topic} makes no sense: {reason(error)}") from None
