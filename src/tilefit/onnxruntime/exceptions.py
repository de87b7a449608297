"""ONNX Runtime's exceptions, which packages catch by name. Each is also a `tilefit.Error`."""

from tilefit import errors


class Fail(errors.Error):
    """A call cannot go on."""


class InvalidArgument(errors.Error):
    """An input or an output's name does not suit the model."""


class NoSuchFile(errors.Error):
    pass


class InvalidProtobuf(errors.Error):
    """The file is no ONNX model."""


class InvalidGraph(errors.Error):
    """The model cannot be compiled."""


class NotImplemented(errors.Error):
    """An option that tilefit refuses."""


class RuntimeException(errors.Error):
    """Never raised, as are those that follow."""


class EPFail(errors.Error):
    pass


class EngineError(errors.Error):
    pass


class NoModel(errors.Error):
    pass


class ModelLoaded(errors.Error):
    pass
