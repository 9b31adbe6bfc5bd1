"""Generates the reproducer's source code."""
