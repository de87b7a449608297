"""Ops on quantised tensors."""
