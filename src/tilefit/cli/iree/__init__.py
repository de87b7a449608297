"""IREE's tools, with IREE's flags and output. Each tool's module has `SYNTAX` and `execute`."""
