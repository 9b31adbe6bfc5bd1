"""Finds where a run's first NaN or infinity arose."""
