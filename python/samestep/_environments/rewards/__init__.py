"""Rewards, computed in worker processes so that a hang or a crash costs only its own group."""

from samestep._environments.rewards.judging import Verdict
from samestep._environments.rewards.scorer import Scorer

__all__ = ["Scorer", "Verdict"]
