"""Reads PyTorch's FX graphs. Their ops are lowered by `frontends/aten`."""
