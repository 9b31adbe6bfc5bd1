"""Keeps chosen calls of a half-precision module in float32."""
