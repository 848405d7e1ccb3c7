"""The rows of the matrix, and the overrides that give a row's recipe its size and its folders."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import yaml

from samestep import InputError, _recipe

ROOT = Path(__file__).resolve().parents[2]
RECIPES = ROOT / "recipes/matrix"
SIZES = "tiny", "real"

_TABLE = yaml.safe_load(Path(__file__).with_name("rows.yaml").read_text())


@dataclass(frozen=True)
class Row:
    name: str
    family: str
    task: str
    lanes: Sequence[str] = ()
    generated: bool = False  # Even at real size.
    same_weights_as: str | None = None
    keeps_up_with: str | None = None

    @property
    def recipe(self) -> Path:
        return RECIPES / f"{self.name}.yaml"

    @property
    def baseline(self) -> str | None:
        return self.same_weights_as or self.keeps_up_with


ROWS = {name: Row(name, **facts) for name, facts in _TABLE["rows"].items()}
LANES = sorted({lane for row in ROWS.values() for lane in row.lanes})


def select(names: Sequence[str]) -> list[Row]:
    """The rows and lanes named, or all, with the rows that they are compared to."""
    if unknown := [name for name in names if name not in (*ROWS, *LANES)]:
        raise InputError(
            f"{unknown[0]} is no lane or row. Choose from: {', '.join([*LANES, *ROWS])}"
        )
    wanted = {row.name for row in ROWS.values() if not names or {row.name, *row.lanes} & {*names}}
    for row in reversed(ROWS.values()):  # A baseline stands above the row that needs it.
        if row.name in wanted and row.baseline:
            wanted.add(row.baseline)
    return [row for row in ROWS.values() if row.name in wanted]


@dataclass(frozen=True)
class Trial:
    """A row at one size."""

    row: Row
    size: str
    root: Path  # Holds the folders of all trials.
    extra: Sequence[str] = ()  # The user's overrides.

    @property
    def folder(self) -> Path:
        return self.root / self.size / self.row.name

    @property
    def generated_model(self) -> Path | None:
        is_generated = self.size == "tiny" or self.row.generated
        return self.root / "models" / self.row.family if is_generated else None

    @property
    def overrides(self) -> list[str]:
        paths = {
            "checkpointing.checkpoint_dir": self.folder / "checkpoints",
            "logger.log_dir": self.folder / "logs",
        }
        if model := self.generated_model:
            paths |= {"policy.model_name": model, "policy.tokenizer.name": model / "tokenizer"}
        quoted = {key: str(path).replace("'", r"\'") for key, path in paths.items()}
        sizing = _TABLE["tiny"] if self.size == "tiny" else []
        return [*(f"{key}='{path}'" for key, path in quoted.items()), *sizing, *self.extra]

    def load(self) -> _recipe.Recipe:
        return _recipe.load(self.row.recipe, self.overrides)
