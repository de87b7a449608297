"""Compiled modules, and the file that holds one."""
