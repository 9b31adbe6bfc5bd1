"""Watches a model's tensors while it trains."""
