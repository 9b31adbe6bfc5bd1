"""Reads and checks a configuration."""
