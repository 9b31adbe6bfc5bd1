"""The reference graph, its provenance and its quantization."""
