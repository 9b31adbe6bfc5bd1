"""Lists and times the nodes of programs that are already lowered."""
