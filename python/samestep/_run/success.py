"""Finds the function that decides whether a sample passes an evaluation."""

from dataclasses import replace
from typing import Any

from samestep._core.values import name_of
from samestep._environments.rewards.scorer import names_of, rewards_of
from samestep._errors import InputError
from samestep._recipe import Recipe


def with_success(recipe: Recipe, success: Any) -> tuple[Recipe, str | None]:
    """`success` is a reward function or its name in metrics, or else one more function, which the
    returned recipe has with a weight of 0. Also returns that name."""
    if success is None:
        return recipe, None
    scored = sorted(recipe.env_names & {"math", "python", "agent"})
    rewards = {name: rewards_of(name, recipe.env[name]) for name in scored}
    known = [pair for each in rewards.values() for pair in zip(each, names_of(each), strict=True)]
    if environment := "agent" in scored and recipe.env["agent"]["environment"]:
        known.append((environment, name_of(environment)))
    if found := [name for code, name in known if success in (code, name)]:
        return recipe, found[0]
    is_code = callable(success) or (isinstance(success, str) and ":" in success)
    if not is_code or not recipe.env_names <= {"python", "agent"}:
        names = ", ".join(name for _, name in known) or "none"
        raise InputError(f"success must be one of the reward functions, which are {names}.")
    if name_of(success) in (name for _, name in known):
        raise InputError(f"success has the name of another reward, {name_of(success)}. Rename it.")
    env = dict(recipe.env)
    for name, functions in rewards.items():
        weights = env[name]["reward_weights"] or [1.0] * len(functions)
        env[name] = env[name] | {"reward": [*functions, success], "reward_weights": [*weights, 0.0]}
    return replace(recipe, env=env), name_of(success)
