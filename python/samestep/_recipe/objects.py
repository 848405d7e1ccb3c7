"""Python's objects in a recipe: functions, classes and rows in memory.

A recipe is text, so while it is resolved each object has a handle in its place, such as
`<passed: correct>`. That is also what the run's recipe.yaml records.
"""

import os
import re
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from omegaconf import OmegaConf

from samestep._core.values import name_of
from samestep._errors import InputError
from samestep._recipe.document import MAX_DEPTH, texts
from samestep._recipe.keys import join

_HANDLE = re.compile(r"<passed: .+>")
_CODE = re.compile(
    r"(env\.\w+\.(reward|tools|environment)|loss_fn\.function|grpo\.adv_estimator\.function)(\.\d+)?"
)


class Objects:
    def __init__(self) -> None:
        self._by_handle: dict[str, Any] = {}

    def as_plain(self, key: str, value: Any, place: str) -> Any:
        """`value` as YAML could hold it. `place` begins an error's message."""
        if key.count(".") >= MAX_DEPTH:
            raise InputError(f"{place}: it nests more than {MAX_DEPTH} deep")
        if isinstance(value, os.PathLike):
            return os.fspath(value)
        if isinstance(value, np.generic | np.ndarray) and not key.endswith(".data_path"):
            return value.tolist()
        if isinstance(value, str | int | float | None):
            return value
        if key.endswith(".data_path"):
            return self._add("rows", value)
        if OmegaConf.is_config(value):
            return OmegaConf.to_container(value)
        if isinstance(value, Mapping):
            return {name: self.as_plain(join(key, name), x, place) for name, x in value.items()}
        if isinstance(value, set | frozenset):
            value = sorted(value, key=str)
        if isinstance(value, Sequence):
            return [self.as_plain(join(key, index), x, place) for index, x in enumerate(value)]
        if _CODE.fullmatch(key) and callable(value):
            return self._add(name_of(value), value)
        raise InputError(f"{place}: {key}: {_describe_wanted(key)}, not a {type(value).__name__}")

    def restore(self, key: str, value: Any) -> Any:
        """Puts the objects back in the place of their handles."""
        if isinstance(value, dict):
            return {name: self.restore(join(key, name), x) for name, x in value.items()}
        if isinstance(value, list):
            return [self.restore(key, x) for x in value]
        if not (isinstance(value, str) and _HANDLE.fullmatch(value)):
            return value
        if value not in self._by_handle:
            raise InputError(
                f"{key}: {value} stands for an object that was passed to samestep.train. "
                "Pass it again, or name its file."
            )
        return self._by_handle[value]

    def _add(self, name: str, value: Any) -> str:
        numbers = ("", *(f" {n}" for n in range(2, len(self._by_handle) + 2)))
        handles = (f"<passed: {name}{number}>" for number in numbers)
        handle = next(x for x in handles if self._by_handle.get(x, value) is value)
        self._by_handle[handle] = value
        return handle


def without_objects(identity: dict[str, Any]) -> dict[str, Any]:
    """A resumed run compares the digests of code and rows, whatever they are called now.
    Checkpoints of format 1 have no key at all for a reward that was passed."""
    passed = {
        key for key, x in identity.items() if any(_HANDLE.fullmatch(t) for _, t in texts("", x))
    }
    kept = {key: value for key, value in identity.items() if key not in passed}
    return kept | {key: "(passed to train)" for key in passed if not key.endswith(".reward")}


def _describe_wanted(key: str) -> str:
    if key.endswith("model_name"):
        return "must be a hub name or a folder, such as save_pretrained writes"
    if key == "policy.lora":
        return 'must be a rank, or a dict such as {"rank": 16, "alpha": 32, "targets": ["q_proj"]}'
    if key.endswith(".environment"):
        return "must be a class or a factory, which is called for each episode"
    if key.startswith("env.agent.options"):
        return "must be a plain value (a factory can give the environment any other)"
    return "must be a function" if _CODE.fullmatch(key) else "must be a plain value"
