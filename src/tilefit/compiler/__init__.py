"""Drives a model down the pipeline, from its source to a module's contents."""
