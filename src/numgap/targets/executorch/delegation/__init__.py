"""Finds which nodes a delegate took, and why it left the others."""
