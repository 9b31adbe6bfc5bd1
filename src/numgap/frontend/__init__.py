"""Turns a user's model into a reference graph."""
