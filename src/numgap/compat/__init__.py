"""Stand-ins for other tools, with their names and arguments."""
