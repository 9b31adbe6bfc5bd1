"""Adds probes to a built `.pte`, and reads them."""
