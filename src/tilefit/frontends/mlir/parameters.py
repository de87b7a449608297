"""`#flow.parameter.named<"scope"::"name">`: a tensor that gets its values at load."""

from __future__ import annotations

import math
import re

import numpy as np

from tilefit.frontends.mlir.dense import static_shape
from tilefit.frontends.mlir.syntax import unquote
from tilefit.frontends.mlir.types import Type
from tilefit.frontends.tree import Elements
from tilefit.ir import limits
from tilefit.ir.graph import Parameter, Tensor, constant, parameter
from tilefit.ir.packing import packed_size
from tilefit.ops.builder import fail
from tilefit.wording import quote

_STRING = r'"(?:[^"\\]|\\.)*+"'
_NAMED = re.compile(
    rf"#\w+\.parameter\.named<\s*(?:({_STRING})\s*::\s*)?({_STRING})\s*(?:,\s*\{{(.*)\}}\s*)?>",
    re.DOTALL,
)
_OPTION = re.compile(rf'(?:^|,)\s*"?(offset|length)"?\s*=\s*([^\s:,]*)|{_STRING}')


def read_parameter(text: str, type_: Type, known: dict[Elements | Parameter, Tensor]) -> Tensor:
    """`known` has the module's parameters so far, so that each is one tensor."""
    match = _NAMED.fullmatch(text) or fail('expected a parameter as in <"scope"::"name">')
    scope, name = (str(unquote(memoryview((x or '""').encode()))) for x in match.group(1, 2))
    if type_.bits != type_.dtype.width:
        fail(f"the parameter {quote(name)} cannot have {type_.element} elements")
    shape = static_shape(type_) if type_.is_tensor else ()
    limits.check_shape(shape)
    options = {}
    for key, digits in (x.groups() for x in _OPTION.finditer(match[3] or "") if x[1]):
        if not re.fullmatch(r"[0-9]{1,18}", digits):
            fail(f"the {key} of the parameter {quote(name)} is not a number of bytes")
        options[key] = int(digits)
    size = packed_size(math.prod(shape), type_.dtype)
    if options.get("length", size) < size:
        fail(f"the length of the parameter {quote(name)} is less than its type's {size:,} bytes")
    if not size:
        return constant(np.zeros(shape, type_.dtype.numpy))
    named = Parameter(
        scope, name, type_.dtype, shape, options.get("offset", 0) if options else None
    )
    return known.setdefault(named, parameter(named))
