"""What tells one run from another besides its recipe's keys: its rows, its rewards' code, and the
files that word its prompts. Checkpoints record it, and a resumed run is compared with that."""

from samestep._run.identity.inputs import digest_inputs
from samestep._run.identity.provenance import Provenance, split_of_saved_run

__all__ = ["Provenance", "digest_inputs", "split_of_saved_run"]
