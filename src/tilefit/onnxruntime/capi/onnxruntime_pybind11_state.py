from tilefit.onnxruntime import *  # noqa: F403
from tilefit.onnxruntime.exceptions import *  # noqa: F403
