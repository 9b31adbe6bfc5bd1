"""Checks the backward of each custom autograd Function against the derivative of its forward."""
