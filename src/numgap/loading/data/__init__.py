"""Data sets: files and iterables, read one sample at a time."""
