"""Turns an ETRecord's graphs into programs that can run."""
