"""Number formats and error metrics."""
