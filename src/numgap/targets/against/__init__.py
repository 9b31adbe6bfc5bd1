"""Second implementations that need no runtime of their own: PyTorch code, and stored arrays."""
