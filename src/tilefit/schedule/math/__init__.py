"""Mathematical functions, expanded into ops that every target has."""
