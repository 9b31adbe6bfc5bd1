"""Checks for other packages' tests."""

from numgap.testing.conformance import check_target

__all__ = ["check_target"]
