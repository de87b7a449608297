"""Our DLPack capsules against PyTorch's, on host memory: `pytest benchmarks/check_dlpack.py`.

It stands apart from the tests, which do not install PyTorch.
"""

import weakref

import numpy as np
import pytest
import torch

from support.dlpack import Lender
from tilefit.ir.dtypes import BY_NAME
from tilefit.runtime.streams import dlpack


def test_capsules_agree_with_pytorch() -> None:
    names = [dtype.numpy.name for dtype in BY_NAME.values() if dtype.width >= 8]
    for name in ["bool", *(name for name in names if hasattr(torch, name))]:
        array = (2.0 ** np.arange(6).reshape(2, 3)).astype(name)
        alive, tensor = weakref.ref(array), torch.from_dlpack(Lender(array))
        assert (tensor.dtype, tensor.data_ptr()) == (getattr(torch, name), array.ctypes.data)
        assert tensor.float().tolist() == array.astype(np.float32).tolist()
        view = dlpack.borrow(tensor[1], None)
        assert view[:4] == (array[1].ctypes.data, dlpack.HOST, (3,), array.dtype)
        del array, tensor
        assert alive() is not None
        del view
        assert alive() is None
    with pytest.raises(BufferError, match="not contiguous"):
        dlpack.borrow(torch.zeros(3).expand(2, 3), None)
