"""Control flow: branches, loops, and the sequences that they carry."""
