"""Finds the cause of each finding."""
