"""The arrays that functions take and give."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.lib.mixins import NDArrayOperatorsMixin

from tilefit.ir.dtypes import Array
from tilefit.iree.runtime.errors import RefusalError
from tilefit.iree.runtime.hal import HalDevice
from tilefit.runtime.session import Session


class DeviceArray(NDArrayOperatorsMixin):
    """A NumPy array, or a result that is still on a GPU.

    Once a function has overwritten it, its contents are that session's state. They stay there, so
    that passing a cache to the next call costs no copy.
    """

    def __init__(self, value: Any) -> None:
        self._value = value
        self._state: tuple[Session, str] | None = None
        self.shape, self.dtype = list(value.shape), value.dtype

    def __repr__(self) -> str:
        return f"<IREE DeviceArray: shape={self.shape}, dtype={self.dtype}>"

    def _current(self) -> Any:
        if (value := self._read()) is None:
            raise RefusalError("a call failed while it wrote this array; make a new one")
        return value

    def _read(self) -> Any:
        if self._state is None:
            return self._value
        array = self._state[0].read(self._state[1])
        return None if array is None else array.view(self.dtype)

    def _take_back(self) -> None:
        self._value, self._state = self._read(), None

    @property
    def is_host_accessible(self) -> bool:
        return self._state is None and isinstance(self._value, np.ndarray)

    def to_host(self) -> Array:
        return np.asarray(self._current())

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        return np.array(self.to_host(), dtype, copy=copy)

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, **named: Any) -> Any:
        if "out" in named:
            for each in named["out"]:
                if isinstance(each, DeviceArray):
                    each._value, each._state = each.to_host(), None
            named["out"] = tuple(map(_on_host, named["out"]))
        return getattr(ufunc, method)(*map(_on_host, inputs), **named)

    def astype(self, dtype: Any, casting: Any = "unsafe", copy: bool = True) -> Array:
        return self.to_host().astype(dtype, casting=casting, copy=copy)

    def reshape(self, *shape: Any) -> Array:
        return self.to_host().reshape(*shape)

    def __iter__(self) -> Iterator[Any]:
        return iter(self.to_host())

    def __getitem__(self, index: Any) -> Any:
        return self.to_host()[index]

    def __reduce__(self) -> tuple[Any, ...]:
        return np.asarray, (self.to_host(),)


def _on_host(value: Any) -> Any:
    return value.to_host() if isinstance(value, DeviceArray) else value


def asdevicearray(
    device: HalDevice,
    a: Any,
    dtype: Any = None,
    *,
    implicit_host_transfer: bool = False,
    memory_type: object = None,
    allowed_usage: object = None,
) -> DeviceArray:
    """A copy. It reaches a GPU with each call that reads it."""
    if isinstance(a, DeviceArray) and dtype is None:
        return a
    return DeviceArray(np.array(a, dtype, order="C"))
