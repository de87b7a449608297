"""From graph nodes to kernels, and from tensors to places in memory."""
