"""Environments, which answer and score the policy: rewards, math, agents and NeMo Gym."""
