"""Reads what ExecuTorch's own tools record. Needs no torch."""
