"""The files in which results are stored."""
