"""Datasets that hold their own replies, for SFT and DPO: read, tokenised once, and mapped."""

from samestep._data.demonstrations.named import NAMES
from samestep._data.demonstrations.sets import (
    DemonstrationSet,
    DemonstrationSplits,
    load_demonstrations,
)

__all__ = ["NAMES", "DemonstrationSet", "DemonstrationSplits", "load_demonstrations"]
