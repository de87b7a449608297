"""Attention, and what surrounds it in a transformer."""
