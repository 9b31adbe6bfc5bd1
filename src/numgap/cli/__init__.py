"""The `numgap` command."""

from numgap.cli.commands import main

__all__ = ["main"]
