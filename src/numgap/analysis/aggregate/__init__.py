"""Figures over many samples, tasks and runs."""
