"""Matches an ETDump's events and tensors to the nodes of its ETRecord."""
