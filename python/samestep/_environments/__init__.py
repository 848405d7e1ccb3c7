"""Whatever answers or scores the policy: reward functions, math, agents and NeMo Gym."""
