"""The datasets that a recipe names, each with `data.default` merged in."""

from typing import Any

from samestep._recipe.document import Tree
from samestep._recipe.keys import DATASET_LISTS
from samestep._recipe.settings import Settings

Dataset = dict[str, Any]


def _entries(tree: Tree, key: str) -> dict[str, Any]:
    """The datasets under `key`, which holds one or a list, by their dotted keys."""
    data = tree.get("data")
    written = data.get(key.removeprefix("data.")) if isinstance(data, dict) else None
    if isinstance(written, list):
        return {f"{key}.{index}": entry for index, entry in enumerate(written)}
    return {key: written} if written else {}


def use_python_rewards(s: Settings) -> None:
    """Sends every dataset to the reward function that the caller passed."""
    data = s.tree["data"] = s.tree.get("data") or {}
    data["default"] = data.get("default") or {}
    entries = {"data.default": data["default"]}
    for key in DATASET_LISTS:
        entries |= _entries(s.tree, key)
    for key, entry in entries.items():
        if entry is not None and (key == "data.default" or "env_name" in entry):
            entry["env_name"] = s.given[f"{key}.env_name"] = "python"
    s.switch_off("the reward function passed to samestep.train wins", "env.python.reward")


def read(s: Settings, key: str) -> list[Dataset]:
    datasets = [_dataset(s, place) for place in _entries(s.tree, key)]
    if not datasets and key == "data.train":
        raise s.error(key, "is required, with a data_path or a dataset_name")
    return datasets


def _dataset(s: Settings, key: str) -> Dataset:
    dataset = s.section("data.default")
    dataset |= {name: s[f"{key}.{name}"] for name in dataset if f"{key}.{name}" in s.given}
    if not (dataset["data_path"] or dataset["dataset_name"]):
        raise s.error(key, "needs a data_path or a dataset_name")
    if dataset["seed"] is None:
        dataset["seed"] = s["grpo.seed"]
    return dataset
