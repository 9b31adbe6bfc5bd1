"""Mistakes that runtimes make, each of which can be imitated on a faulty site."""
