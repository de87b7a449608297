"""Pattern matchers. They recognise a node by its structure, whichever ops it came from."""
