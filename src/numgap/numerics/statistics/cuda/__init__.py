"""The back end for floats on CUDA, compiled by Triton."""
