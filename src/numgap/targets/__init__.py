"""Builds, runs and observes a model on a runtime. Judges nothing."""

from numgap.targets.closed import ClosedTarget

__all__ = ["ClosedTarget"]
