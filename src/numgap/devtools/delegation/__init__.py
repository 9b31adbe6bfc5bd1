"""Computes the figures of the delegation report."""
