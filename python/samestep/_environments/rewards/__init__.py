"""Rewards, computed in worker processes so that a hang or a crash costs only its own group."""
