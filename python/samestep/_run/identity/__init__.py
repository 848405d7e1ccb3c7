"""Detects whether a resumed run has changed in ways that its recipe's keys do not show.

A checkpoint records digests of the rows, the rewards' code, the prompt files and the tokenizer.
"""

from samestep._run.identity.inputs import digest_inputs
from samestep._run.identity.provenance import Provenance, split_of_saved_run

__all__ = ["Provenance", "digest_inputs", "split_of_saved_run"]
