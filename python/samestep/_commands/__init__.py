"""The command line. Each command is one file, which parses flags, calls and prints."""
