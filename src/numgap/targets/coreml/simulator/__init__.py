"""Runs a Core ML program in PyTorch, on any platform."""
