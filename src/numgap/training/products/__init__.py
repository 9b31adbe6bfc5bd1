"""Finds the matrix products inside a module's own code, to inspect or to simulate them."""
