"""Helpers that every package may use: paths, secrets, terminal output, cores and exiting."""
