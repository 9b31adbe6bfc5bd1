"""Compares and summarizes finished training logs."""
