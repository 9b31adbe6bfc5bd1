"""Matches the tensors of a second implementation to the reference graph's operators, by value.

Names are not used. Execution order and data flow shorten the search where they are known.
"""
