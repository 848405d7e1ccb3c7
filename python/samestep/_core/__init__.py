"""Helpers that every package may use: paths, secrets, terminal output and the like."""
