"""Records a run's inputs for its checkpoints, and compares them with a checkpoint's."""

import json
import zlib
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

from samestep._data import DemonstrationSet, PromptSet
from samestep._data.hold_out import SplitBy
from samestep._errors import InputError
from samestep._recipe import Recipe
from samestep._run.identity import format_1, rows
from samestep._text import Text

_OTHER_ROWS = "data.train: its rows differ, so the epoch would start afresh"


class Review(NamedTuple):
    """How a checkpoint's inputs differ from this run's. The bindings read it in this order."""

    recipe: dict[str, str]
    changes: list[str]
    has_other_rows: bool
    renumbered: list[int]
    notice: str


@dataclass
class Provenance:
    recipe: Recipe
    inputs: dict[str, str]  # The digests of the code and files that the recipe names.
    prompts: PromptSet | DemonstrationSet
    text: Text
    split_by: SplitBy

    def __post_init__(self) -> None:
        self._origins = [used for _, used in self.prompts.origins()]

    def record(self) -> str:
        data = {"rows": self._rows, "split_by": self.split_by, "prompts": rows.pack(self._origins)}
        return json.dumps({"inputs": self.inputs, "data": data})

    def review(self, saved: str) -> Review:
        info = json.loads(saved)
        try:
            return self._migrate(info) if info["format_version"] == 1 else self._compare(info)
        except (KeyError, TypeError, AttributeError, zlib.error) as error:
            raise InputError(
                f"The newest checkpoint's training_info.json has been altered ({error!r}). "
                "Restore it, or start again with --fresh."
            ) from error

    @cached_property
    def _rows(self) -> str:
        prompts = self.prompts
        return rows.digest_rows(prompts) if isinstance(prompts, PromptSet) else prompts.digest()

    def _compare(self, info: dict[str, Any]) -> Review:
        changes = _describe_changes(info["inputs"], self.inputs)
        is_same = info["data"]["rows"] == self._rows
        before = rows.unpack(info["data"]["prompts"]) if is_same else None
        return self._review(info["recipe"], changes, before, "")

    def _migrate(self, info: dict[str, Any]) -> Review:
        recipe, adopted = format_1.migrate_recipe(info["recipe"], self.recipe)
        before = None
        if isinstance(self.prompts, PromptSet):
            before = format_1.reread(info, self.recipe, self.prompts, self.text)
        if before is None:
            return self._review(recipe, [], None, "")
        return self._review(recipe, [], before.origins, format_1.describe(before, adopted))

    def _review(
        self, recipe: dict[str, str], changes: list[str], before: rows.Origins | None, notice: str
    ) -> Review:
        if before is None:
            return Review(recipe, [*changes, _OTHER_ROWS], True, [], notice)
        return Review(recipe, changes, False, rows.renumber(before, self._origins), notice)


def split_of_saved_run(checkpoints: Path) -> SplitBy:
    """A run keeps its held-out rows, so every command draws them as its checkpoints did."""
    folders = sorted(checkpoints.glob("step_*"), key=lambda path: (len(path.name), path.name))
    for folder in reversed(folders):
        with suppress(OSError, ValueError, KeyError, TypeError):  # The engine names the damage.
            info = json.loads((folder / "training_info.json").read_bytes())
            by_row = info["format_version"] == 1 or info["data"]["split_by"] == "row"
            return "row" if by_row else "question"
    return "question"


def _describe_changes(before: dict[str, str], now: dict[str, str]) -> list[str]:
    def change(name: str) -> str:
        return "is new" if name not in before else "has changed" if name in now else "is gone"

    return [f"{name}: {change(name)}" for name in before | now if before.get(name) != now.get(name)]
