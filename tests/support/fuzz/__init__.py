"""A seeded mutation fuzzer for the files that tilefit reads. See docs/internals/testing.md."""
