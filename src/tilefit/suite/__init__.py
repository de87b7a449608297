"""Runs a folder of models over several targets, and compares the results of two runs."""
