"""Finds the function that decides whether a sample passes an evaluation."""

from dataclasses import replace
from typing import Any

from samestep._core.values import name_of
from samestep._environments.rewards.scorer import names_of, rewards_of
from samestep._errors import InputError
from samestep._recipe import Recipe


def with_success(recipe: Recipe, success: Any) -> Recipe:
    """If `success` is a function that the recipe lacks, adds it with a weight of 0."""
    is_code = callable(success) or (isinstance(success, str) and ":" in success)
    known = _scorers(recipe, environment_name="")
    if not is_code or any(success == code for code, _ in known):
        return recipe
    if not recipe.env_names <= {"python", "agent"}:
        raise _refusal(known)
    if name_of(success) in (name for _, name in known):
        raise InputError(f"success has the name of another reward, {name_of(success)}. Rename it.")
    env = dict(recipe.env)
    for name in recipe.env_names:
        functions = rewards_of(name, env[name])
        weights = env[name]["reward_weights"] or [1.0] * len(functions)
        env[name] = env[name] | {"reward": [*functions, success], "reward_weights": [*weights, 0.0]}
    return replace(recipe, env=env)


def name_in_metrics(recipe: Recipe, success: Any, environment_name: str) -> str | None:
    """`success` is a reward function or the environment, or the name of either's scores."""
    if success is None:
        return None
    known = [pair for pair in _scorers(recipe, environment_name) if pair[1]]
    if found := [name for code, name in known if success in (code, name)]:
        return found[0]
    raise _refusal(known)


def _scorers(recipe: Recipe, environment_name: str) -> list[tuple[Any, str]]:
    scored = sorted(recipe.env_names & {"math", "python", "agent"})
    rewards = [rewards_of(name, recipe.env[name]) for name in scored]
    known = [pair for each in rewards for pair in zip(each, names_of(each), strict=True)]
    if environment := "agent" in scored and recipe.env["agent"]["environment"]:
        known.append((environment, environment_name))
    return known


def _refusal(known: list[tuple[Any, str]]) -> InputError:
    names = ", ".join(name for _, name in known if name) or "none"
    return InputError(f"success must be one of the reward functions, which are {names}.")
