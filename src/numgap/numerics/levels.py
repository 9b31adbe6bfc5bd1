"""The SNRs at which a verdict changes. Reading a stored result needs them, and not torch."""

FLOAT32_DB = 100.0
"""Outputs this close differ only in the order of float32 sums."""
MATCH_DB = 80.0
"""Outputs at least this close are the same but for float32 rounding."""
RUINED_DB = 10.0
"""Below this, the error is about a third of the output or more."""
