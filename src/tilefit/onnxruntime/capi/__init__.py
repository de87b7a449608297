"""Other places from which packages import the same names.

Each file runs twice if it is imported both as tilefit's and as ONNX Runtime's, so none defines any.
"""

from tilefit.onnxruntime.capi import _pybind_state as _pybind_state
from tilefit.onnxruntime.capi import onnxruntime_pybind11_state as onnxruntime_pybind11_state
