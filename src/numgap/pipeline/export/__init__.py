"""Checks the exported or compiled model against the eager one."""
