"""Builds, runs and observes a model on a runtime. Judges nothing."""
