"""Reads the datasets of a recipe's `data` section, and turns their rows into tokenised prompts."""

from samestep._data.examples import Example
from samestep._data.prompts import PromptSet
from samestep._data.sources import DATASET_NAMES, PROCESSORS
from samestep._data.splits import Splits, load_splits

__all__ = ["DATASET_NAMES", "PROCESSORS", "Example", "PromptSet", "Splits", "load_splits"]
