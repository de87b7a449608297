"""Readers that turn a model into a graph."""
