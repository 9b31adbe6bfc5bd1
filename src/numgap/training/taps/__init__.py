"""Gets at a model's tensors without changing what it computes."""
