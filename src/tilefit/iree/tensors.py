"""Tensors as IREE's tools print them."""

from __future__ import annotations

import numpy as np

from tilefit.ir.dtypes import Array, type_text


def format_element(element: np.generic) -> str:
    if element.dtype.kind == "b":
        return f"{int(element.item()):02}"
    number = element.item()
    return str(number) if isinstance(number, int) else f"{number:G}"


def format_tensor(array: Array, most_elements: int) -> str:
    """Every bracket is printed, even after the elements have run out."""

    def nested(part: Array, allowed: int) -> str:
        if part.ndim <= 1:
            shown = " ".join(map(format_element, part.reshape(-1)[:allowed]))
            return f"{shown}..." if part.size > allowed else shown
        if allowed == 0 and len(part):
            return f"[{nested(part[0], 0)}]" * len(part)
        rows = (nested(row, max(allowed - n * row.size, 0)) for n, row in enumerate(part))
        return "".join(f"[{row}]" for row in rows)

    return f"{type_text(array.shape, array.dtype)}={nested(array, most_elements)}"
