"""The path from a request to its result."""
