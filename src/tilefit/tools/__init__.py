"""What explains a model or watches it: the report, the debugger, the tuner and the shrinker."""
