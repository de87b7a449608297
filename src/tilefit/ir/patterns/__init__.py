"""Tells what a node is by its structure, whichever ops it came from. Nothing here rewrites."""
