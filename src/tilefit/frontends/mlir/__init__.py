"""The MLIR front end: a parser for the text form, and lowerings for its dialects."""
