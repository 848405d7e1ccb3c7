"""The keywords of `samestep.train` and `samestep.evaluate`, as the recipe keys that they set."""

import os
from collections.abc import Collection, Iterator, Mapping
from difflib import get_close_matches
from typing import Any

from samestep._core.values import dig
from samestep._data.sources import TRL_ROWS
from samestep._errors import InputError
from samestep._recipe import keys, objectives, overrides, trl_names
from samestep._recipe.datasets import AGENT, entries_of
from samestep._recipe.document import Document, map_texts
from samestep._recipe.interpolation import escape
from samestep._recipe.objects import Objects

# `grpo` stands for the objective's own section, and `python` for each environment with rewards.
KEYS = {
    "model": "policy.model_name",
    "teacher": "teacher.model_name",
    "data": "data.train.data_path",
    "validation": "data.validation.data_path",
    "system_prompt": "data.default.system_prompt",
    "reward": "env.python.reward",
    "reward_weights": "env.python.reward_weights",
    "concurrency": "env.python.concurrency",
    "tools": "env.agent.tools",
    "environment": "env.agent.environment",
    "advantage": "grpo.adv_estimator.function",
    "loss": "loss_fn.function",
    "lora": "policy.lora",
    "lr": "policy.lr",
    "steps": "grpo.max_num_steps",
    "group_size": "grpo.num_generations_per_prompt",
    "seed": "grpo.seed",
    "max_new_tokens": "policy.generation.max_new_tokens",
    "temperature": "policy.generation.temperature",
    "output": "checkpointing.checkpoint_dir",
}
OF_REWARDS = "reward", "reward_weights", "concurrency"
_OF_GRPO = "advantage", "loss"
_OF_SAMPLING = *OF_REWARDS, "tools", "environment", "group_size", "max_new_tokens", "temperature"
# NeMo RL's defaults are for a cluster: 512 samples a step, and 50 steps to warm up.
_STARTER = {"grpo.num_prompts_per_step": 4, "grpo.num_generations_per_prompt": 8}


def refuse_unknown(function: str, unknown: Collection[str], known: Collection[str]) -> None:
    if lines := [f"{function} has no argument {x!r}. {_advise(x, known)}" for x in unknown]:
        raise InputError("\n".join(lines))


def _advise(name: str, known: Collection[str]) -> str:
    if name in trl_names.ADVICE:
        return trl_names.ADVICE[name]
    if name in KEYS:
        return "Only samestep.train has."
    is_key = any(key.rpartition(".")[2] == name for key in keys.HONOURED)
    key = trl_names.KEYS.get(name) or (keys.suggest("", name) if is_key else None)
    if keyword := next((x for x in known if key and KEYS.get(x) == key), None):
        return f"Use {keyword}=, which sets {key}."
    if key:
        return f'Set it in overrides={{"{key}": ...}}.'
    if close := get_close_matches(name.lower(), known, 1):
        return f"Did you mean {close[0]}=?"
    return f"Its arguments are {', '.join(known)}. Recipe keys go in overrides=."


class Keywords:
    """Writes keywords into a recipe. Call `make_room` before its overrides, and `apply` after."""

    def __init__(
        self, written: Document, given: Mapping[str, Any], objects: Objects, evaluating: bool
    ) -> None:
        self._written, self._objects, self._evaluating = written, objects, evaluating
        self._given = {name: value for name, value in given.items() if value is not None}

    def make_room(self) -> None:
        """Removes what the recipe says about things that the keywords replace."""
        tree = self._written.tree
        if (objective := self._given.get("objective")) is not None:
            if objective not in objectives.NAMES:
                raise InputError(f"objective must be one of {objectives.NAMES}, not {objective!r}.")
            own = {objective: tree.get(objective) or {}}
            self._written.tree = {x: tree[x] for x in tree if x not in objectives.NAMES} | own
        for keyword, split in (("data", "train"), ("validation", "validation")):
            if keyword in self._given and isinstance(dataset := dig(tree, "data", split), dict):
                _drop(dataset, "dataset_name", "subset", "split", "rows")
            elif keyword in self._given and dataset is not None:
                del tree["data"][split]
        if "validation" in self._given:
            for dataset in entries_of(tree).values():
                _drop(dataset, "split_validation_size")
        if "data" in self._given and self._evaluating:
            for section in objectives.NAMES:
                _drop(tree.get(section), "max_val_samples")

    def apply(self, has_recipe: bool) -> dict[str, Any]:
        """Returns the keys for the environments that have rewards, which are not known yet."""
        self._refuse_misfits()
        if "system_prompt" in self._given:
            for dataset in entries_of(self._written.tree).values():
                _drop(dataset, "system_prompt", "system_prompt_file")
        for name in (x for x in KEYS if x in self._given and x not in OF_REWARDS):
            for key, value in self._keys_for(name, self._plain(name)):
                self._set(key, value, _place(name))
        if "data" in self._given and self._evaluating:
            self._evaluate_all_rows()
        if not has_recipe:
            self._start_small()
        of_rewards = {name: self._plain(name) for name in OF_REWARDS if name in self._given}
        for env_name in ("python", AGENT):
            self._written.places |= {f"env.{env_name}.{x}": _place(x) for x in of_rewards}
        return of_rewards

    @property
    def has_agent(self) -> bool:
        return bool(self._given.get("tools")) or "environment" in self._given

    @property
    def _objective(self) -> str:
        return objectives.named_in(self._written)

    def _refuse_misfits(self) -> None:
        misfits: tuple[str, ...] = () if self._objective == "grpo" else _OF_GRPO
        if self._objective in objectives.SUPERVISED:
            misfits += _OF_SAMPLING
        for name in filter(self._given.__contains__, misfits):
            why = "is GRPO's alone" if name in _OF_GRPO else "has no use, as that samples nothing"
            raise InputError(f"The objective is {self._objective}, and {name}= {why}.")

    def _plain(self, name: str) -> Any:
        """Its text stays text, even if it holds `${`."""
        plain = self._objects.as_plain(KEYS[name], self._given[name], _place(name))
        return plain if name in OF_REWARDS else map_texts("", plain, lambda _, text: escape(text))

    def _keys_for(self, name: str, value: Any) -> Iterator[tuple[str, Any]]:
        yield KEYS[name], _as_lora_section(value) if name == "lora" else value
        if name == "steps":
            yield "grpo.max_num_epochs", None
        if name == "validation":
            self._refuse_same_rows(value)
            if self._get("grpo.val_at_end") is None:  # Or a short run would never validate.
                yield "grpo.val_at_end", True
        if name == "output":
            yield "logger.log_dir", value
        if name in ("tools", "environment") and self.has_agent:
            yield "data.default.env_name", AGENT
        if name in ("data", "validation") and self._objective not in objectives.SUPERVISED:
            key = KEYS[name].replace("data_path", "dataset_name")
            if not (self._get(key) or self._get("data.default.dataset_name")):
                yield key, TRL_ROWS

    def _refuse_same_rows(self, name: str) -> None:
        parts = (f"data.{x}.{key}" for x in ("train", "validation") for key in ("split", "subset"))
        is_named = isinstance(self._given["validation"], str | os.PathLike)
        if is_named and name == self._get(KEYS["data"]) and not any(map(self._get, parts)):
            raise InputError(
                f"data= and validation= both name {name}. Choose a split, as in "
                'overrides={"data.validation.split": "test"}.'
            )

    def _evaluate_all_rows(self) -> None:
        for dataset in entries_of(self._written.tree).values():
            _drop(dataset, "split_validation_size", "repeat")
        for key, value in {"data.validation": None, "data.shuffle": False}.items():
            self._set(key, value, _place("data"))
        if self._get("grpo.max_val_samples") is None:
            self._set("grpo.max_val_samples", None, _place("data"))

    def _start_small(self) -> None:
        starter: dict[str, Any] = dict(_STARTER) if self._objective == "grpo" else {}
        if self._get("policy.scheduler") is None and self._get("policy.megatron_cfg") is None:
            starter["policy.lr_schedule"] = "constant"
        for key, value in starter.items():
            if self._get(key) is None:
                self._set(key, value, "the default without a recipe")

    def _get(self, key: str) -> Any:
        return dig(self._written.tree, *objectives.respell(key, self._objective).split("."))

    def _set(self, key: str, value: Any, place: str) -> None:
        overrides.assign(self._written, objectives.respell(key, self._objective), value, place)


def _as_lora_section(value: Any) -> Any:
    if isinstance(value, bool) or value == 0:
        return {"enabled": bool(value)}
    return {"enabled": True} | (value if isinstance(value, dict) else {"rank": value})


def _place(name: str) -> str:
    return f"the argument {name}"


def _drop(dataset: Any, *names: str) -> None:
    for name in names if isinstance(dataset, dict) else ():
        dataset.pop(name, None)
