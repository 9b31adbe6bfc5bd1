"""Searches for the smallest subgraph that still shows a fault."""
