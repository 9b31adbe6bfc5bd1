"""Runs a comparison over a data set."""
