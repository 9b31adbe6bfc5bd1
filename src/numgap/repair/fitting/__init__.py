"""Repairs that keep the scheme: fits scales, ranges, weights and biases to calibration samples.

All of it works in the unchanged model's graph. A tensor that the recipe divides by scales is
divided only while it is rounded, so no step of the search exports or quantizes again.
"""
