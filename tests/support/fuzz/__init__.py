"""A seeded mutation fuzzer for the files that tilefit reads. docs/limits.md says how to run it."""
