"""Runs and traces a backward pass, so that gradients are further outputs of the reference graph."""
