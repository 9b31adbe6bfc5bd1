"""Turns a capture into a result."""
