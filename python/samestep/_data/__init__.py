"""Reads the datasets of a recipe's `data` section, and tokenises their rows."""

from samestep._data.demonstrations import DemonstrationSet, DemonstrationSplits, load_demonstrations
from samestep._data.examples import NO_ENVIRONMENT, Example
from samestep._data.prompts import PromptSet
from samestep._data.sources import DATASET_NAMES, PROCESSORS
from samestep._data.splits import Splits, load_splits

AnySplits = Splits | DemonstrationSplits

__all__ = [
    "DATASET_NAMES",
    "NO_ENVIRONMENT",
    "PROCESSORS",
    "AnySplits",
    "DemonstrationSet",
    "DemonstrationSplits",
    "Example",
    "PromptSet",
    "Splits",
    "load_demonstrations",
    "load_splits",
]
