"""Atomic files, locks and temporary folders."""
