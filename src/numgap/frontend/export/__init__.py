"""Builds the reference graph through `torch.export`."""
