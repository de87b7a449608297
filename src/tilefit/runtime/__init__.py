"""Loads and runs modules. It needs neither the compiler nor any model format's library."""
