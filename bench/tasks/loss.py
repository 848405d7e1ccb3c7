"""GRPO's clipped objective, as a user would write it for `loss=`."""

import torch


def clipped(
    logprobs: torch.Tensor, old_logprobs: torch.Tensor, advantages: torch.Tensor
) -> torch.Tensor:
    ratio = (logprobs - old_logprobs).exp()
    return -torch.minimum(advantages * ratio, advantages * ratio.clamp(0.8, 1.2))
