"""What Optimum imports to run a model. The tools that rewrite models are not here."""
