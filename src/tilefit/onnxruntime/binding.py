"""Inputs and outputs that are named before a run. A bound output gets a copy of its result."""

from __future__ import annotations

import ctypes
import math
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from tilefit.errors import Error
from tilefit.ir.dtypes import Array, type_text
from tilefit.onnxruntime.options import RunOptions
from tilefit.onnxruntime.values import OrtValue, as_value, check_on_host, dtype_of
from tilefit.wording import quote

if TYPE_CHECKING:
    from tilefit.onnxruntime.session import InferenceSession


def _array_at(address: int, element_type: Any, shape: Sequence[int]) -> Array:
    dtype = dtype_of(element_type)
    size = math.prod(shape) * dtype.itemsize
    if size and not address:
        raise RuntimeError("the bound memory has a null address")
    memory = memoryview((ctypes.c_char * size).from_address(address))
    return np.ndarray(tuple(shape), dtype, memory)


class IOBinding:
    def __init__(self, session: InferenceSession) -> None:
        self._session = session
        self._inputs: dict[str, Any] = {}
        self._places: dict[str, Array | None] = {}  # None where the run allocates
        self._outputs: list[OrtValue] = []

    def bind_cpu_input(self, name: str, arr_on_cpu: Any) -> None:
        if name not in self._session._takes:
            raise RuntimeError(f"input {quote(name)} is unknown")
        self._inputs[name] = arr_on_cpu

    def bind_ortvalue_input(self, name: str, ortvalue: OrtValue) -> None:
        self.bind_cpu_input(name, ortvalue.numpy())

    def bind_input(
        self,
        name: str,
        device_type: str,
        device_id: int,
        element_type: Any,
        shape: Sequence[int],
        buffer_ptr: int,
    ) -> None:
        check_on_host(device_type)
        self.bind_cpu_input(name, _array_at(buffer_ptr, element_type, shape))

    def bind_ortvalue_output(self, name: str, ortvalue: OrtValue) -> None:
        self._places[name] = ortvalue.numpy()

    def bind_output(
        self,
        name: str,
        device_type: str = "cpu",
        device_id: int = 0,
        element_type: Any = None,
        shape: Sequence[int] | None = None,
        buffer_ptr: int | None = None,
    ) -> None:
        check_on_host(device_type)
        if buffer_ptr is None:
            self._places[name] = None
        elif element_type is None or shape is None:
            raise ValueError("`buffer_ptr` needs `element_type` and `shape`")
        else:
            self._places[name] = _array_at(buffer_ptr, element_type, shape)

    def get_outputs(self) -> list[OrtValue]:
        return list(self._outputs)

    def copy_outputs_to_cpu(self) -> list[Array]:
        return [value.numpy().copy() for value in self._outputs]

    def clear_binding_inputs(self) -> None:
        self._inputs.clear()

    def clear_binding_outputs(self) -> None:
        self._places.clear()
        self._outputs.clear()

    def synchronize_inputs(self) -> None:
        """A run returns only when it is done."""

    synchronize_outputs = synchronize_inputs

    def _run(self, options: RunOptions | None) -> None:
        """Whatever goes wrong is a `RuntimeError`, as in ONNX Runtime."""
        if not self._places:
            raise RuntimeError("no output is bound")
        try:
            results = self._session.run(list(self._places), self._inputs, options)
        except (Error, ValueError) as error:
            raise RuntimeError(str(error)) from error
        self._outputs = list(map(as_value, results))
        for number, (name, place) in enumerate(self._places.items()):
            if place is not None:
                _fill(place, results[number], name)
                self._outputs[number] = OrtValue(place)


def _fill(place: Array, result: Array, name: str) -> None:
    if (place.shape, place.dtype) != (result.shape, result.dtype):
        own, bound = (type_text(x.shape, x.dtype) for x in (result, place))
        raise RuntimeError(f"output {quote(name)} is {own}, and its bound memory is {bound}")
    place[...] = result
