"""Statistics of a tensor from one pass over it, in a form that merges."""
