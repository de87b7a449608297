"""ROCm: machine code in a linked HSACO file."""
