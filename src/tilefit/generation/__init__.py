"""Text from a language model's folder: a layer over a model with state."""
