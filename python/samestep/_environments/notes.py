"""What the user's code has to say about a sample, for the logs alone."""

import json
from dataclasses import dataclass, field
from typing import Any


@dataclass
class Notes:
    measurements: dict[str, float] = field(default_factory=dict)  # By their names in metrics.
    extras: dict[str, Any] = field(default_factory=dict)  # For rollouts.jsonl.

    def add(self, other: "Notes") -> None:
        self.measurements |= other.measurements
        self.extras |= other.extras

    def extras_as_json(self) -> str:
        """For the engine, which carries them with the sample."""
        return json.dumps(self.extras) if self.extras else ""
