from tilefit.onnxruntime import *  # noqa: F403
