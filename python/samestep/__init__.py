"""GRPO post-training in which the sampler and the trainer agree to the bit."""
