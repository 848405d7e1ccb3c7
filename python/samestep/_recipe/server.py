"""The server inside a run, and how the policy's replies are parsed, there and for agents."""

from typing import Any

from samestep._recipe import keys
from samestep._recipe.backends import MCORE
from samestep._recipe.datasets import AGENT, GYM
from samestep._recipe.settings import Settings

_SERVER = "policy.generation.http_server"
_MCORE_PARSERS = f"{MCORE}.parsers"  # Names such as qwen3-coder-tool and deepseek-r1-reasoning.
_TEMPLATE = ("policy.tokenizer.chat_template", "policy.tokenizer.chat_template_kwargs")


def select(s: Settings, env_names: set[str]) -> None:
    has_server = GYM in env_names or s[f"{_SERVER}.enabled"]
    s.learn(server=has_server, parsing=has_server or AGENT in env_names)
    for ours in _TEMPLATE:
        _link_template(s, ours, only_episodes=env_names <= {AGENT, GYM})


def _link_template(s: Settings, ours: str, only_episodes: bool) -> None:
    """In NeMo RL, a server's template applies to episodes, but not to other datasets."""
    stated = [key for key in keys.feeding(ours) if s[key] is not None]
    if not stated:
        return
    winner, *losers = stated
    s.switch_off(f"{winner} is set, and wins", *losers)
    if (s[winner] or None) == (s[ours] or None):
        return
    if not only_episodes:
        problem = "and a run has one template for its datasets and its server; set that key instead"
        raise s.error(winner, f"differs from {ours}, {problem}")
    s.switch_off(f"{winner} is set, and wins", ours)
    s.sources[ours] = [winner]


def identity(s: Settings) -> dict[str, Any]:
    """Uses the tokenizer's keys, since a resumed run may change its backend."""
    return {key: s[key] for key in _TEMPLATE}


def settings(s: Settings) -> dict[str, Any]:
    server = s.section(_SERVER)
    parsers = s[_MCORE_PARSERS] or []
    tool_parsers = [name for name in parsers if not name.endswith("-reasoning")]
    if server["reasoning"] is None:
        server["reasoning"] = bool(_backends_parser(s, "reasoning")) or parsers != tool_parsers
    if server["tool_format"] is None:
        stated = _backends_parser(s, "tool_format") or _mcore_tool_format(s, tool_parsers)
        server["tool_format"] = "hermes" if stated == "qwen3" else stated  # TensorRT-LLM's name.
    return server | {"enabled": s.facts["server"]}


def _backends_parser(s: Settings, name: str) -> str | None:
    return next((s[key] for key in keys.feeding(f"{_SERVER}.{name}") if s[key]), None)


def _mcore_tool_format(s: Settings, names: list[str]) -> str | None:
    formats = keys.HONOURED[f"{_SERVER}.tool_format"].type.removesuffix("|null").split("|")
    known = {f"{name.replace('_', '-')}-tool": name for name in formats}
    if unknown := [name for name in names if name not in known]:
        supported = f"{', '.join(known)} and those that end in -reasoning"
        raise s.error(_MCORE_PARSERS, f"{unknown[0]!r} is unknown; the parsers are {supported}")
    if len(names) > 1:
        raise s.error(_MCORE_PARSERS, "names more than one tool parser; keep one")
    return known[names[0]] if names else None
