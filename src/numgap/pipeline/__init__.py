"""Runs the steps of a comparison in order, and keeps the build cache."""
