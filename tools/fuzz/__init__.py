"""Coverage-guided fuzzing of the parsers that Samestep has of its own. See README.md."""
