"""Sorts a tokenizer's added tokens by what they are for. Its files say little of that: Qwen3's
<tool_call> is not marked special, and Gemma's <table> is an ordinary word of its vocabulary."""

import re
from collections.abc import Iterable
from typing import Any

_BRACKETED = re.compile(r"[^\w\s].*\w.*[^\w\s]")
_BARRED = re.compile(r"<[|\uff5c].+>|<.+[|\uff5c]>")  # DeepSeek's bars are the full-width ones.
_THOUGHT_OR_TOOL = re.compile(r"think|thought|reasoning|tool.|function.call|channel|python.tag")
_SEPARATORS = "<|message|>", "[ARGS]", "[CALL_ID]", '<|"|>'  # Within a call.
# gpt-oss's reply is several messages. It is read with these, which other text still may not spell.
_HARMONY = {"<|start|>", "<|end|>", "<|channel|>", "<|message|>"}
_OPENS, _CLOSES = {"begin", "start"}, {"end", "/"}
# The names of tokens that frame a message. They come in pairs as tags do, but are not content.
_FRAME = {
    *("system", "developer", "user", "human", "assistant", "model", "bot", "tool", "observation"),
    *("", "s", "im", "turn", "text", "sentence", "role", "header id", "message", "response"),
    *("inst", "sys", "system prompt", "available tools", "vision", "image", "audio", "video"),
}


class AddedTokens:
    """`control` are those that text from outside the recipe must not be able to write. Of them,
    `tags` mark the parts of a reply: its thought, its tool calls, its answer."""

    def __init__(self, backend: Any, named: Iterable[Any], templates: Iterable[str]) -> None:
        self.by_id: dict[int, Any] = backend.get_added_tokens_decoder()
        source = "\n".join(templates)
        self.control = {
            id_: token.content
            for id_, token in self.by_id.items()
            if token.content.strip() and (token.special or _is_markup(token.content, source))
        }
        self.tags = _tags({*self.control.values()}) - {*map(str, named)}
        shown = self.tags | (_HARMONY if _HARMONY.issubset(self.control.values()) else set())
        self.hidden = {  # Left out of a reply's text.
            id_ for id_, token in self.by_id.items() if token.special and token.content not in shown
        }


def _is_markup(token: str, template: str) -> bool:
    token = token.strip()
    if not _BRACKETED.fullmatch(token):
        return False
    is_role = _stem(token) in _FRAME - {"", "s"}  # A template may put these together from parts.
    return is_role or token in template or bool(_BARRED.fullmatch(token) or _is_known_tag(token))


def _is_known_tag(token: str) -> bool:
    stem = _stem(token)
    return token in _SEPARATORS or (stem not in _FRAME and bool(_THOUGHT_OR_TOOL.search(stem)))


def _tags(tokens: set[str]) -> set[str]:
    """Those named after thinking or tools, and any other pair such as <answer> and </answer>."""
    closers = {token for token in tokens if _CLOSES & {*_words(token)}}
    paired = ({*map(_stem, closers)} & {*map(_stem, tokens - closers)}) - _FRAME
    return {token for token in tokens if _stem(token) in paired or _is_known_tag(token)}


def _words(token: str) -> list[str]:
    return re.findall(r"[^\W_]+|/", re.sub(r"(start|begin|end)of", r"\1 ", token.lower()))


def _stem(token: str) -> str:
    """What is left of <|end_of_thought|> or </thought>: thought."""
    return " ".join(word for word in _words(token) if word not in {*_OPENS, *_CLOSES, "of"})
