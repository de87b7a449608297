"""Another library's tensors on a fake GPU, which behave as PyTorch's do."""

import ctypes
import weakref

import numpy as np

from support.fake_drivers.objects import Stream

_pointer_of = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


class _Storage:
    def __init__(self, fake, gpu, array, offset):
        start = fake.allocate(gpu, offset + array.nbytes) if array.size else 0
        self.address = start + offset
        self.__array_interface__ = array.__array_interface__ | {"data": (self.address, False)}
        if start:
            weakref.finalize(self, fake.deallocate, start).atexit = False


class ForeignTensor:
    """It ends where its allocation does. Its values are still to be written, on its own stream."""

    def __init__(self, fake, array, gpu=0, offset=0, index=...):
        self._fake, self._gpu, self._index = fake, gpu, index
        self.storage = _Storage(fake, gpu, array, offset)
        self.stream = fake.objects[fake.add(Stream(gpu))]
        address, data = self.storage.address, array.reshape(-1).view(np.uint8).copy()

        def write():
            if any(start <= address < start + n for start, (_, n) in fake.allocations.items()):
                fake.bytes_at(address, data.size)[:] = data

        self.stream.pending.append(write)

    def __dlpack_device__(self):
        return self._fake.dlpack_type, self._gpu

    def __dlpack__(self, *, stream=None):
        if self._fake.current() != self._gpu:
            raise BufferError("Can't export tensors on a different CUDA device index")
        self._fake.objects[stream].wait_for(self.stream)
        capsule = np.asarray(self.storage)[self._index].__dlpack__()
        device = (ctypes.c_int32 * 2).from_address(_pointer_of(capsule, b"dltensor") + 8)
        device[:] = self.__dlpack_device__()
        return capsule
