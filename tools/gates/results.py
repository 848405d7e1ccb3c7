"""What a trial came to, and whether that still holds."""

import hashlib
import json
from dataclasses import asdict, dataclass, field
from functools import cache
from importlib.util import find_spec
from pathlib import Path
from typing import Any, Self

from safetensors import safe_open

import samestep
from gates import models
from gates.rows import RECIPES, ROOT, Trial
from samestep._logs.series import Metrics, load_metrics


@dataclass
class Result:
    fingerprint: str = ""
    model: str = ""
    seconds: float = 0  # Over all attempts.
    error: str | None = "not finished"  # None once the run has been judged.
    failures: list[str] = field(default_factory=list)
    metrics: Metrics = field(default_factory=dict)
    first_rollouts: str = ""  # Digests.
    final_weights: str = ""

    @property
    def passed(self) -> bool:
        return self.error is None and not self.failures

    @classmethod
    def read(cls, trial: Trial) -> Self:
        try:
            return cls(**json.loads((trial.folder / "result.json").read_text()))
        except (OSError, ValueError, TypeError):
            return cls()

    def write(self, trial: Trial) -> None:
        trial.folder.mkdir(parents=True, exist_ok=True)
        draft = trial.folder / "result.tmp"
        draft.write_text(json.dumps(asdict(self)))
        draft.replace(trial.folder / "result.json")

    def collect(self, trial: Trial) -> None:
        """Takes from a finished run what the table and the comparisons need."""
        logs = max((trial.folder / "logs").glob("exp_*"))
        self.error, self.metrics = None, load_metrics(logs)
        groups = map(json.loads, (logs / "rollouts.jsonl").read_text().splitlines())
        self.first_rollouts = _digest([group for group in groups if group["step"] == 1])
        last = max(map(int, self.metrics["train/loss"]))
        self.final_weights = _digest_masters(trial.folder / f"checkpoints/step_{last}/state")


def fingerprint(resolved_recipe: dict[str, Any]) -> str:
    return _digest([resolved_recipe, _digest_sources()])


@cache
def _digest_sources() -> list[str]:
    """The engine, its Python edge, and the files that the recipes name."""
    engine = find_spec("samestep._engine")
    assert engine and engine.origin
    package = Path(samestep.__file__).parent
    files = [Path(engine.origin), Path(models.__file__), *package.rglob("*.py")]
    files += [*(RECIPES / "tasks").glob("*.*"), *(ROOT / "examples/gym").glob("*.*")]
    return [hashlib.sha256(path.read_bytes()).hexdigest() for path in sorted(files)]


def _digest_masters(state: Path) -> str:
    """Empty if there are none. How they are split into files makes no difference."""
    tensors = {}
    for path in state.glob("master*.safetensors"):
        with safe_open(path, "numpy") as file:
            for name in file.offset_keys():
                tensors[name] = hashlib.sha256(file.get_tensor(name)).hexdigest()
    return _digest(tensors) if tensors else ""


def _digest(value: object) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()
