"""The public functions. Each makes a request, starts the work and stores the result."""
