"""The `tilefit` command. Each command's module has `configure(parser)` and `execute(options)`."""
