"""Multi-turn episodes with users' environments and tools, each in a process of its own."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from samestep._environments.agents.dialogues import Dialogues

__all__ = ["Dialogues"]


# Loaded on first use: workers import this package too, and the less they hold the faster they fork.
def __getattr__(name: str) -> Any:
    if name in __all__:
        return getattr(import_module("samestep._environments.agents.dialogues"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
