"""Divides the output's error among sites and stages."""
