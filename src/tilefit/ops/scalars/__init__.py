"""Functions of scalars, for the bodies of ops."""
