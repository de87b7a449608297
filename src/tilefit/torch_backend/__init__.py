"""`torch.compile(net, backend="tilefit")`, which PyTorch finds through an entry point."""

from tilefit.torch_backend.backend import backend

__all__ = ["backend"]
