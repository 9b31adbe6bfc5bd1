"""Decides whether a site's error is rounding or a fault."""
