"""Removes a completion's thoughts and tool calls, leaving what it says to its reader."""

import re
from typing import Any

Completion = str | list[dict[str, Any]]

_NAMES = "think|thinking|thought|reasoning|seed:think"
# After the usual tags come Magistral's, Kimi's, OpenThoughts', Gemma's and gpt-oss's.
_THOUGHT_TAG = re.compile(
    rf"(?P<opens><(?:{_NAMES})>|\[THINK\]|\u25c1think\u25b7|<\|begin_of_thought\|>|"
    r"<\|channel>|<\|channel\|>analysis)|"
    rf"</(?:{_NAMES})>|\[/THINK\]|\u25c1/think\u25b7|<\|end_of_thought\|>|"
    r"<channel\|>|<\|channel\|>final",
    re.IGNORECASE,
)
# A string in a call's JSON may spell any tag.
_CALL = r'<(tool_?call)>(?:\s*[{\[](?:"(?:\\.|[^"\\])*+"?|[^"<])*+)'
_JSON_CALL = re.compile(rf"{_CALL}</\1>", re.IGNORECASE | re.DOTALL)
_TOOL_CALL = re.compile(rf"{_CALL}?.*?(</\1>|\Z)", re.IGNORECASE | re.DOTALL)
_SPECIAL_TOKEN = re.compile(r"<\|\w+\|>|</s>")


def spoken_turns(completion: Completion) -> list[str]:
    """The assistant's turns, in order."""
    if isinstance(completion, str):
        return [_spoken(completion)]
    return [_spoken(_text_of(turn)) for turn in completion if turn["role"] == "assistant"]


def _text_of(turn: dict[str, Any]) -> str:
    content = turn.get("content") or ""
    return content if isinstance(content, str) else "".join(p.get("text", "") for p in content)


def _spoken(text: str) -> str:
    text = _JSON_CALL.sub("\n", text)
    kept: list[str] = []
    start, thinking = 0, False
    for tag in _THOUGHT_TAG.finditer(text):
        if tag["opens"] and not thinking:
            kept.append(text[start : tag.start()])
        elif not thinking:  # The chat template opened this thought, in the prompt.
            kept.clear()
        start, thinking = tag.end(), bool(tag["opens"])
    if not thinking:
        kept.append(text[start:])
    return _SPECIAL_TOKEN.sub(" ", _TOOL_CALL.sub("\n", "\n".join(kept)))
