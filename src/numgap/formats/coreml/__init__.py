"""Core ML's programs and debug symbols."""
