"""GRPO post-training in which the sampler and the trainer agree to the bit.

The names in `__all__` and `samestep.rewards.math` are public. Everything else is internal.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from samestep._errors import InputError, RunError

if TYPE_CHECKING:
    from samestep import rewards
    from samestep._models.model import Model, Sample
    from samestep._run.train import Run, train

__all__ = ["InputError", "Model", "Run", "RunError", "Sample", "rewards", "train"]

# Loaded on first use, because reward workers import this package and have no need of torch.
_HOMES = {"_models.model": ("Model", "Sample"), "_run.train": ("Run", "train")}


def __getattr__(name: str) -> Any:
    if name == "rewards":
        return import_module("samestep.rewards")
    for home, names in _HOMES.items():
        if name in names:
            return getattr(import_module(f"samestep.{home}"), name)
    raise AttributeError(f"module 'samestep' has no attribute {name!r}")
