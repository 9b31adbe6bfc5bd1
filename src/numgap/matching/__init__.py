"""Matches another run's tensors to the reference graph's operators."""
