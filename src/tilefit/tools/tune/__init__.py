"""The tuner: measures the plans that fit, a kernel at a time, on the real device."""
