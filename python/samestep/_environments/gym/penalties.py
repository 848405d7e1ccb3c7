"""NeMo RL's rules for which turns are flagged, and which episodes lose their reward."""

from collections.abc import Sequence
from itertools import pairwise
from typing import Any

from samestep._core.values import dig
from samestep._environments.episodes import AgentTurn
from samestep._errors import InputError
from samestep._text import Text

Item = dict[str, Any]  # An element of a Responses API output.

_CALL_PATTERNS = ["<tool_call>", "</tool_call>", "<function_call>", "</function_call>"]
_THINKING_TAGS = ["<think>", "</think>"]


class Penalties:
    def __init__(self, config: dict[str, Any], switches: dict[str, Any], text: Text) -> None:
        """`config` is env.nemo_gym, and `switches` is reward_penalties."""
        self._patterns = _read_strings(config, "invalid_tool_call_patterns", _CALL_PATTERNS)
        self._tags = _read_strings(config, "thinking_tags", _THINKING_TAGS)
        self._switches = switches
        self._text = text
        stated = switches.get("token_ids") or {}
        self._unwanted = set(stated.get("unwanted") or [])
        self._tag_ids = self._find_tag_ids(stated) if self._is_on("malformed_think_tag") else []

    def flags(self, item: Item) -> tuple[bool, bool]:
        """Whether the turn that `item` ends has an invalid tool call, and malformed thinking."""
        answer = _answer(item)
        words, tags_allowed = (_reasoning(item), 1) if answer is None else (answer, 0)
        return (
            any(pattern in words for pattern in self._patterns),
            any(words.count(tag) > tags_allowed for tag in self._tags),
        )

    def forfeits_reward(self, items: list[Item], turns: list[AgentTurn]) -> bool:
        sampled = (token for turn in turns for token in turn.token_ids)
        return (
            (self._is_on("duplicated_reasoning") and _repeats_reasoning(items))
            or (self._is_on("empty_final_answer") and _lacks_answer(items))
            or (self._is_on("unwanted_tokens") and not self._unwanted.isdisjoint(sampled))
            or (self._is_on("malformed_think_tag") and self._misuses_tags(turns))
        )

    def _is_on(self, penalty: str) -> bool:
        return bool(self._switches.get(f"penalize_{penalty}"))

    def _misuses_tags(self, turns: list[AgentTurn]) -> bool:
        opening, closing = self._tags[:2]
        seen = 0
        for turn in turns:
            words = self._text.decode(turn.token_ids, keep_special=True)
            if turn.malformed_thinking or opening in words or words.count(closing) > 1:
                return True
            if self._tag_ids and not self._closes_thought(turn.prompt_ids[seen:], turn.token_ids):
                return True
            seen = len(turn.prompt_ids) + len(turn.token_ids)
        return False

    def _closes_thought(self, new_prompt: Sequence[int], sampled: Sequence[int]) -> bool:
        """Only the template may open a thought, and the turn must close just that one."""
        opening, closing = self._tag_ids
        left_open = new_prompt.count(opening) - new_prompt.count(closing)
        return left_open <= 1 and opening not in sampled and sampled.count(closing) == left_open

    def _find_tag_ids(self, stated: dict[str, Any]) -> list[int]:
        """The ids that open and close a thought, or none if the tags are not one token each."""
        if len(self._tags) < 2:
            raise InputError("env.nemo_gym.thinking_tags needs an opening and a closing tag.")
        given = [stated.get("think_open"), stated.get("think_close")]
        start, *encoded = self._text.encode_prompts(["", *self._tags[:2]])
        spelt = [ids[-1] if len(ids) == len(start) + 1 else None for ids in encoded]
        ids = [found if id_ is None else id_ for id_, found in zip(given, spelt, strict=True)]
        known = [id_ for id_ in ids if id_ is not None]
        if len(known) < 2 and given != [None, None]:
            raise InputError(
                "Set both reward_penalties.token_ids.think_open and think_close, or neither."
            )
        return known if len(known) == 2 else []


def _read_strings(config: dict[str, Any], key: str, default: list[str]) -> list[str]:
    value = config.get(key) or default
    if not (isinstance(value, list) and all(each and isinstance(each, str) for each in value)):
        raise InputError(f"env.nemo_gym.{key} must be a list of non-empty strings, not {value!r}.")
    return value


def _first_text(parts: Any) -> str | None:
    words = dig(parts[0], "text") if isinstance(parts, list) and parts else None
    return words if isinstance(words, str) else None


def _answer(item: Item) -> str | None:
    content = item.get("content")
    return content if isinstance(content, str) else _first_text(content)


def _reasoning(item: Item) -> str:
    return (_first_text(item.get("summary")) or "") if item.get("type") == "reasoning" else ""


def _repeats_reasoning(items: list[Item]) -> bool:
    pairs = ((_reasoning(first), _answer(second) or "") for first, second in pairwise(items))
    return any(thought.strip() == answer.strip() != "" for thought, answer in pairs)


def _lacks_answer(items: list[Item]) -> bool:
    if items[-1].get("type") == "function_call":
        return False
    answers = [answer for item in items if (answer := _answer(item)) is not None]
    return not answers or not answers[-1].strip()
