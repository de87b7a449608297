"""Targets, as data: their limits, caches and instructions."""
