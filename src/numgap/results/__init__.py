"""Plain typed data, and the way it is stored."""
