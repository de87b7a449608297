"""Random graphs, drawn from a seed, and the check of every back end on them: docs/testing.md."""

from support.random_graphs.graph import RandomGraph

__all__ = ["RandomGraph"]
