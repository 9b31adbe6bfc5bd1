"""What a runtime recorded: its events, tied to a record of the program, and their times."""
