"""All that is spelt IREE's way: its flags, values and output, and stand-ins for its tools.

Each tool is the module of its name, with `SYNTAX` and `execute`. `compiler` and `runtime` are
IREE's Python packages.
"""

TOOLS = ("compile", "run-module", "benchmark-module", "check-module", "import-onnx")
