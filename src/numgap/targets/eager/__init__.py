"""Targets that run the module itself, with no export."""
