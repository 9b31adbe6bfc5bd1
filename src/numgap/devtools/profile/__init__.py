"""Divides the recorded time among operators, modules and lines."""
