"""ExecuTorch: its portable kernels and the XNNPACK delegate."""
