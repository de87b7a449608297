"""Reads and writes users' files. Nothing here knows what a model or a module is."""
