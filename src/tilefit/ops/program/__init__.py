"""What `builder.py` does with the nodes that ops have added, to make a function of them."""
