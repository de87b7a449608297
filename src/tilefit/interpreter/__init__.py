"""What the IR means, in NumPy. Every later stage is tested against it."""
