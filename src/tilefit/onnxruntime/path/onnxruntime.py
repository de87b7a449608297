"""What a child process imports as `onnxruntime`, once `install` has put this folder on the path."""

import sys

import tilefit.onnxruntime

sys.modules[__name__] = tilefit.onnxruntime
