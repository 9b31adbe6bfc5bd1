"""Compares the tensors that a runtime logged in an ETDump."""
