"""Writes graph nodes as MLIR."""
