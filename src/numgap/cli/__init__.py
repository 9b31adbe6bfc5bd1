"""The `numgap` command."""

from numgap.cli.program import main

__all__ = ["main"]
