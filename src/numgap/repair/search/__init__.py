"""Finds the cheapest changes of precision, in a simulation of the roundings."""
