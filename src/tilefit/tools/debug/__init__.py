"""Runs a model against the reference interpreter, a kernel at a time."""
