"""GRPO post-training in which the sampler and the trainer agree to the bit.

The names in `__all__` and `samestep.rewards.math` are public. Everything else is internal.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from samestep._errors import InputError, RunError

if TYPE_CHECKING:
    from samestep import rewards
    from samestep._api import evaluate, train
    from samestep._models.model import Model, Sample
    from samestep._run.reporter import STOP
    from samestep._run.train import Run

__all__ = [
    "STOP",
    "InputError",
    "Model",
    "Run",
    "RunError",
    "Sample",
    "evaluate",
    "rewards",
    "train",
]

# Loaded on first use, because reward workers import this package and have no need of torch.
_HOMES = {
    "_api": ("evaluate", "train"),
    "_models.model": ("Model", "Sample"),
    "_run.reporter": ("STOP",),
    "_run.train": ("Run",),
}


def __getattr__(name: str) -> Any:
    if name == "rewards":
        return import_module("samestep.rewards")
    for home, names in _HOMES.items():
        if name in names:
            return getattr(import_module(f"samestep.{home}"), name)
    raise AttributeError(f"module 'samestep' has no attribute {name!r}")


def __dir__() -> list[str]:
    """For a notebook's completion, which would not find the names that are not loaded yet."""
    return __all__
