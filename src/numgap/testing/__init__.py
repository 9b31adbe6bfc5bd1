"""Checks for other packages' tests."""

from numgap.testing.assertions import assert_matches
from numgap.testing.conformance import check_target

__all__ = ["assert_matches", "check_target"]
