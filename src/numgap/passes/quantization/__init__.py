"""Quantizes a program, and keeps its float weights for the reference."""
