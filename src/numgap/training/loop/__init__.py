"""Watches the training loop around the model: its losses, backward passes and optimizers."""
