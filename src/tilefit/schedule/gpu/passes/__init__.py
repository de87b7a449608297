"""Graph passes that lay out operands and split work for the GPU's schedules."""
