"""Fault hypotheses: errors that runtimes make, each of which can be simulated on a faulty site."""
