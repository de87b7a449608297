"""From kernels and programs to machine code, and from that code back to what it really uses."""
