"""NeMo Gym as an environment: its agents play whole episodes against Samestep's server."""

from samestep._environments.gym.gym import Gym

__all__ = ["Gym"]
