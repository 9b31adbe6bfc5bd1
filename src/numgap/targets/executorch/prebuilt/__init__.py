"""Probes a `.pte` that was built elsewhere, of which no lowered graph is known."""
