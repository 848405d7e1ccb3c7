"""NeMo Gym as an environment. Its agents run whole episodes against Samestep's server."""
