"""The schedule families for CPUs."""
