"""The back end for floats on the CPU, compiled by Numba."""
