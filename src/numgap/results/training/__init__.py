"""Training logs and their differences."""
