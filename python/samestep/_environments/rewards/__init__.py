"""Rewards, computed in worker processes so that a hang or a crash costs only its own group."""

from samestep._environments.rewards.scorer import Scorer
from samestep._environments.rewards.weighted_sum import GroupResult

__all__ = ["GroupResult", "Scorer"]
