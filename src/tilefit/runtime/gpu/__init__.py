"""What all GPU devices share, above their drivers."""
