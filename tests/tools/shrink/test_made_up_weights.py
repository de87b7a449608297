"""The constants that stand in for weights in a reproducer, for every element type."""

import numpy as np
import pytest
from onnx import TensorProto, defs

from support.models import Net, interpret
from tilefit.compiler.request import Request
from tilefit.frontends.onnx.table import TYPE_CODES
from tilefit.ir.dtypes import BOOL
from tilefit.tools.shrink.reproducer import outline_of

TYPES = sorted(TYPE_CODES, key=str)


def stand_in(content):
    outline = outline_of(Request(content))
    cut = outline.cut(outline.ops[-1:], outline.constants)
    assert len(cut.made_up) == 1
    (result,) = interpret(outline.write(cut), [])
    return result.astype(np.float64)


def check(values, shape):
    assert values.shape == shape and np.isfinite(values).all() and values.min() >= 0
    assert len(np.unique(values)) > 1


@pytest.mark.parametrize("shape", [(2, 3), (5, 9)])
@pytest.mark.parametrize("dtype", TYPES, ids=str)
def test_in_onnx(dtype, shape):
    net = Net(opset=defs.onnx_opset_version())
    weights = (np.arange(np.prod(shape)).reshape(shape) > 0).astype(dtype.numpy)
    model = net.model(net.Cast(weights, to=TensorProto.FLOAT))
    check(stand_in(model.SerializeToString()), shape)


@pytest.mark.parametrize("shape", [(2, 3), (5, 9)])
@pytest.mark.parametrize("is_torch", [False, True])
@pytest.mark.parametrize("dtype", TYPES, ids=str)
def test_in_mlir(dtype, is_torch, shape):
    element = "s" * (is_torch and dtype.kind == "signed" and dtype is not BOOL) + str(dtype)
    builtin = f"tensor<{shape[0]}x{shape[1]}x{element}>"
    type_ = f"!torch.vtensor<{list(shape)},{element}>" if is_torch else builtin
    value = f"dense_resource<left_out> : {builtin}"
    constant = (
        f"torch.vtensor.literal({value}) : {type_}" if is_torch else f"arith.constant {value}"
    )
    text = f"""func.func @main() -> {type_} {{
      %w = {constant}
      %y = util.optimization_barrier %w : {type_}
      return %y : {type_}
    }}"""
    check(stand_in(text.encode()), shape)
