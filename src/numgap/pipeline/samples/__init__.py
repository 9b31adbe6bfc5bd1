"""Generates samples where the given ones could not show a fault."""
