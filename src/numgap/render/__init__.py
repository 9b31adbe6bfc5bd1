"""Presents results. Computes nothing."""
