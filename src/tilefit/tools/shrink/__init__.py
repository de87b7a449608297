"""Shrinks a model that shows a fault in tilefit to a few ops, without its weights."""
