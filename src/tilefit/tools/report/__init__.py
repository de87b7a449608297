"""One self-contained page about a module or a source model."""
