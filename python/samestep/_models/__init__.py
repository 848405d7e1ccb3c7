"""Finds, downloads and exports models, and runs one outside training."""
