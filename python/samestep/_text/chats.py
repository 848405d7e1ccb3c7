"""The types of the conversations that go into a chat template."""

import secrets
from typing import Any, NamedTuple, Self

Message = dict[str, Any]
Prompt = str | list[Message]
Variables = dict[str, Any]

# Begins each placeholder that goes through a template. No text can guess it, and digits survive
# whatever a template does: tojson, repr, trim and changes of case.
NONCE = str(10**19 + secrets.randbelow(9 * 10**19))


def mark(index: int) -> str:
    """A placeholder for a text, which shows whether and where a template writes that text."""
    return f"{NONCE}9{index:06}"


class Chat(NamedTuple):
    messages: list[Message]
    tools: list[dict[str, Any]] | None = None
    variables: Variables | None = None
    opens_reply: bool = True  # Whether the template adds its generation prompt.


class TrustedText(str):
    """A message's content with text from the recipe's prompt files, whose control tokens count."""

    own: tuple[range, ...]  # Where the trusted text is.

    def __new__(cls, before: str, data: str = "", after: str = "") -> Self:
        text = super().__new__(cls, before + data + after)
        text.own = range(len(before)), range(len(before) + len(data), len(text))
        return text

    def __add__(self, data: str) -> "TrustedText":
        longer = TrustedText("", str.__add__(self, data))
        longer.own = self.own
        return longer


class Prefill(str):
    """The content of a last assistant message, which the model is to continue."""


def prefill_of(messages: list[Message]) -> str:
    content = messages[-1].get("content") if messages else None
    return content if isinstance(content, Prefill) else ""
