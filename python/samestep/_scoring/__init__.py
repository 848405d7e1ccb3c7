"""Rewards, computed in worker processes so that a hang or a crash costs only its own sample."""

from samestep._scoring.scorer import Scorer, Verdict

__all__ = ["Scorer", "Verdict"]
