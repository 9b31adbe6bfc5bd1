"""Takes a probed program to another machine, and reads what comes back."""
