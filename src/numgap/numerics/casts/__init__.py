"""Bit-exact casts to the low-precision formats of training, on any device."""
