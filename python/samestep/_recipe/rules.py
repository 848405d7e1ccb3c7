"""Refuses a recipe that asks for a missing feature, or whose keys contradict each other."""

import re
from collections.abc import Iterator

from samestep._errors import InputError
from samestep._logs.gates import check_syntax
from samestep._recipe import conditions, keys
from samestep._recipe.document import Document
from samestep._recipe.kinds import show
from samestep._recipe.objectives import SUPERVISED
from samestep._recipe.settings import Settings


def lacking(feature: str, remedy: str) -> str:
    return f"needs {feature}, which Samestep does not support; {remedy}"


def refuse_other_algorithms(document: Document) -> None:
    """Runs before any `${...}` is evaluated, since such a recipe's other keys are unknown here."""
    for section, name in keys.ALGORITHMS.items():
        if document.tree.get(section) is not None:
            raise document.error(section, lacking(name, "it has GRPO, SFT, DPO and distillation"))


def refuse_features(s: Settings) -> None:
    """Reports all the missing features in one error, so that the user can fix them in one go."""
    if problems := [str(s.error(key, problem)) for key, problem in _problems(s)]:
        raise InputError("\n".join(problems))


def _problems(s: Settings) -> Iterator[tuple[str, str]]:
    given = {key: value for key, value in s.given.items() if value is not None}
    for key, value in given.items():
        pattern = keys.MEDIA.get(keys.listed_as(key))
        if pattern and re.fullmatch(pattern, str(value), re.IGNORECASE | re.VERBOSE):
            yield key, f"{show(value)} {lacking('vision or audio input', 'use text')}"
    for key, value in given.items():
        listed = keys.listed_as(key)
        if listed not in keys.REFUSED or s.why_off(key):
            continue
        feature, off_values = keys.REFUSED[listed]
        value = s[key] if listed in keys.HONOURED else value
        if value not in off_values:
            remedy = f"set it to {' or '.join(map(show, off_values or [None]))}"
            yield key, f"{show(value)} {lacking(feature.replace('{}', str(value)), remedy)}"


def refuse_contradictions(s: Settings) -> None:
    for key, entry in keys.ENTRIES.items():
        for condition, problem, _ in entry.refused_if:
            if conditions.holds(condition, s):
                raise s.error(key, conditions.fill_in(problem, s))
    if s.objective not in SUPERVISED:
        _check_batch_size(s)


def _check_batch_size(s: Settings) -> None:
    key = "policy.train_global_batch_size"
    batch, rollout = s[key], s["grpo.num_prompts_per_step"] * s["grpo.num_generations_per_prompt"]
    product = "(prompts x generations)"
    if rollout % batch:
        raise s.error(key, f"{batch} must divide the rollout's {rollout} samples {product}")
    if batch != rollout and s["loss_fn.force_on_policy_ratio"]:
        problem = f"needs one update a rollout; set {key} to {rollout}"
        raise s.error("loss_fn.force_on_policy_ratio", problem)
    if batch != rollout and s.facts["single_controller"]:
        raise s.error(key, f"async_rl makes one update a step; set it to {rollout} {product}")


def read_gates(s: Settings) -> dict[str, str]:
    """The gates by name, with their syntax checked before any training."""
    gates = {str(name): gate for name, gate in s["gates"].items() if gate is not None}
    for name, gate in gates.items():
        s.convert(f"gates.{name}", "text", gate)
        try:
            check_syntax(gate)
        except InputError as error:
            raise s.error(f"gates.{name}", str(error)) from None
    return gates
