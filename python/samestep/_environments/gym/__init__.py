"""NeMo Gym as an environment. Its agents run whole episodes against Samestep's server."""

from samestep._environments.gym.gym import Gym

__all__ = ["Gym"]
