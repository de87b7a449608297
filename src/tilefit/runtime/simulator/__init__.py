"""Runs GPU kernels on the host, strictly: what would only go wrong now and then is an error."""
