"""Judges a trace against the reference graph. Knows no runtime."""
