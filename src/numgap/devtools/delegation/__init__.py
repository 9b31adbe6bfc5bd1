"""The figures of the delegation report."""
