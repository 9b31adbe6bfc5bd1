"""The public functions. Each checks its arguments, starts the work and stores the result."""
