"""Runs a program in Core ML itself. Needs macOS."""
