"""Minifies a fault to a script that needs neither numgap nor the user's model."""
