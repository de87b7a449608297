"""A NumPy-like library that builds graph nodes. Front ends write each op once, on top of it."""
