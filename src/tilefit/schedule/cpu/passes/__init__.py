"""Graph passes that lay out operands for the CPU's schedules."""
