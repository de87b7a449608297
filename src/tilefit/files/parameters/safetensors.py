"""safetensors: the length of a header, the header as JSON, and the tensors."""

from __future__ import annotations

import math
from typing import Annotated

import msgspec

from tilefit.errors import expect
from tilefit.files.parameters.stored import StoredTensor, fields, part
from tilefit.ir import dtypes as t
from tilefit.ir.packing import packed_size
from tilefit.wording import quote

_Size = Annotated[int, msgspec.Meta(ge=0, lt=1 << 62)]

_TYPES = {"BOOL": t.BOOL, "F16": t.F16, "BF16": t.BF16, "F32": t.F32, "F64": t.F64}
_TYPES |= {"I8": t.I8, "I16": t.I16, "I32": t.I32, "I64": t.I64}
_TYPES |= {"U8": t.U8, "U16": t.U16, "U32": t.U32, "U64": t.U64}
_TYPES |= {"F8_E4M3": t.F8E4M3FN, "F8_E5M2": t.F8E5M2, "F8_E8M0": t.F8E8M0, "F4": t.F4E2M1}
_TYPES |= {"F8_E4M3FNUZ": t.F8E4M3FNUZ, "F8_E5M2FNUZ": t.F8E5M2FNUZ}


class _Tensor(msgspec.Struct):
    dtype: str
    shape: Annotated[tuple[_Size, ...], msgspec.Meta(max_length=64)]
    data_offsets: tuple[_Size, _Size]


class _Index(msgspec.Struct):
    weight_map: dict[str, str]


def read(content: memoryview) -> dict[str, StoredTensor]:
    (length,) = fields("Q", content, 0)
    header = msgspec.json.decode(part(content, 8, length), type=dict[str, msgspec.Raw])
    header.pop("__metadata__", None)
    data, tensors, spans = content[8 + length :], {}, []
    for name, text in header.items():
        tensor = msgspec.json.decode(text, type=_Tensor)
        (start, end), dtype = tensor.data_offsets, _TYPES.get(tensor.dtype)
        fits = start <= end and (
            not dtype or end - start == packed_size(math.prod(tensor.shape), dtype)
        )
        expect(fits, f"the bytes of {quote(name)} do not suit its type")
        own = part(data, start, end - start, f"it is cut short before the end of {quote(name)}")
        tensors[name] = StoredTensor(
            own, len(own), tensor.shape, dtype, "" if dtype else tensor.dtype
        )
        spans.append((start, end))
    spans.sort()
    starts, ends = [*(start for start, _ in spans), len(data)], [0, *(end for _, end in spans)]
    expect(starts == ends, "its tensors overlap, or do not fill it")
    return tensors


def read_index(text: str) -> dict[str, str]:
    """The shard that has each tensor."""
    return msgspec.json.decode(text, type=_Index).weight_map
