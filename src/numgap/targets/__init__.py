"""Builds, runs and observes a model on a runtime. Judges nothing."""

from numgap.ir.raw_trace import RawTrace, RawValue
from numgap.targets.closed import ClosedTarget
from numgap.targets.open import OpenTarget

__all__ = ["ClosedTarget", "OpenTarget", "RawTrace", "RawValue"]
