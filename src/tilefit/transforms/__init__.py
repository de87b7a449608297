"""Graph rewrites, one to a file. `tilefit.compiler` lists them in order."""
