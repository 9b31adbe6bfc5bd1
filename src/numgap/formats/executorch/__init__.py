"""ExecuTorch's programs, records and dumps."""
