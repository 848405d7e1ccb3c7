"""The `env` section: which environments a run uses, and their settings."""

from typing import Any

from samestep._core.values import as_list
from samestep._recipe import gym
from samestep._recipe.datasets import AGENT, GYM, PUZZLE
from samestep._recipe.settings import Settings

TURNS = "grpo.max_rollout_turns"
AGENT_TURNS = 10
_BOARD = f"env.{PUZZLE}.cfg.game_config"
MAX_MOVES = f"env.{PUZZLE}.cfg.max_moves"


def select(s: Settings, env_names: set[str]) -> None:
    """Reads the sections of the environments in use, and switches off the others' keys."""
    s.learn(agent=AGENT in env_names, puzzle=PUZZLE in env_names)
    gym.select(s, env_names)
    for name in {"math", "python"} - env_names:
        s.switch_off(f"no dataset has env_name: {name}", f"env.{name}")
    _limit_turns(s, env_names)


def _limit_turns(s: Settings, env_names: set[str]) -> None:
    defaults = {AGENT: AGENT_TURNS, PUZZLE: s[MAX_MOVES]}
    if env_names.isdisjoint(defaults):
        by_gym = "NeMo Gym's agents limit their own turns"
        s.switch_off(by_gym if GYM in env_names else "no dataset has a second turn", TURNS)
    elif s[TURNS] is None:
        s.record(TURNS, max(turns for name, turns in defaults.items() if name in env_names))
    elif PUZZLE in env_names and MAX_MOVES not in s.given and s[TURNS] > s[MAX_MOVES]:
        s.record(MAX_MOVES, s[TURNS])


def give_rewards(s: Settings, env_names: set[str], keywords: dict[str, Any]) -> None:
    """Sets the keys that keywords stand for, in each environment that takes reward functions."""
    takers = sorted(env_names & {"python", AGENT})
    for name, value in keywords.items():
        if not takers:
            problem = "every dataset's environment gives its own rewards"
            raise s.error("data.train", f"{problem}; call samestep.train without {name}")
        for env_name in takers:
            s.record(f"env.{env_name}.{name}", value)


def check_rewards(s: Settings, env_names: set[str]) -> None:
    for name in sorted(env_names & {"python", AGENT}):
        key = f"env.{name}.reward"
        functions, weights = as_list(s[key]), s[f"{key}_weights"]
        if not functions and not (name == AGENT and s["env.agent.environment"]):
            remedy = 'name a function, as in "rewards.py:score", or pass reward='
            raise s.error(key, f"is required by env_name: {name}; {remedy}")
        if weights is not None and len(weights) != len(functions):
            raise s.error(f"{key}_weights", f"needs one weight for each function in {key}")


def notices(s: Settings) -> list[str]:
    if s[TURNS] == 1:  # A recipe easily inherits this from NeMo RL's base recipe.
        return [f"{TURNS} is 1, so the policy never sees its environment's answer."]
    return gym.notices(s)


def settings(s: Settings, env_names: set[str], server: dict[str, Any]) -> dict[str, Any]:
    parsing = {name: server[name] for name in ("tool_format", "reasoning")}
    return {
        "math": s.section("env.math"),
        "python": s.section("env.python"),
        AGENT: s.section("env.agent") | {"tools": as_list(s["env.agent.tools"])} | parsing,
        PUZZLE: s.section(_BOARD) | {"max_moves": s[MAX_MOVES]} | s.section(f"env.{PUZZLE}"),
        GYM: gym.settings(s, server) if GYM in env_names else None,
    }
