"""An array of another library, as DLPack sees it."""

from tilefit.runtime.streams import dlpack


class Lender:
    def __init__(self, array, is_old=False):
        self.view = dlpack.View(array.ctypes.data, dlpack.HOST, array.shape, array.dtype, array)
        self.is_old = is_old

    def __dlpack_device__(self):
        return dlpack.HOST

    def __dlpack__(self, max_version=None, **_):
        return dlpack.lend(self.view, None if self.is_old else max_version)
