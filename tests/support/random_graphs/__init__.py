"""Random graphs from a seed, and the check of each back end. See docs/internals/testing.md."""

from support.random_graphs.graph import RandomGraph

__all__ = ["RandomGraph"]
