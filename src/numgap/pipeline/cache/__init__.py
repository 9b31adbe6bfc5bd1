"""Keeps builds between runs."""
