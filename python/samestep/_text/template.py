"""A model's chat templates, chosen and run as transformers does."""

import re
from datetime import date
from functools import cached_property
from typing import Any

from samestep._errors import InputError
from samestep._text.chats import Chat, Message, Prefill, Variables, mark, prefill_of
from samestep._text.renderer import RENDERER, Arguments, Runaway
from samestep._text.replies.thoughts import END_THINK, THINK, opens_thought

# Some templates (Llama 3.2, Granite) write today's date, which would change every prompt between a
# run and its resumption. They get the date that Llama's falls back on.
_TODAY = re.compile(r"""strftime_now\(\s*(['"])(.*?)\1\s*\)""")
_FIXED_DATE = date(2024, 7, 26)
# transformers would take these as its own arguments, and not pass them to the template.
NOT_VARIABLES = {
    *("chat_template", "conversation", "conversations", "messages", "tools", "tokenize"),
    *("add_generation_prompt", "continue_final_message", "return_assistant_tokens_mask"),
}


class ChatTemplate:
    """With no sources, a conversation is its messages' contents run together."""

    def __init__(self, sources: dict[str, str], variables: Variables) -> None:
        self.sources = sources  # By name.
        self._dated = {name: with_fixed_date(source) for name, source in sources.items()}
        self._variables = variables

    def render(self, chat: Chat) -> str:
        [text] = self.render_each([chat])
        if isinstance(text, InputError):
            raise text
        return text

    def attempt(self, chat: Chat) -> str:
        """Like `render`, but empty if the template refuses, so that another form can be tried."""
        try:
            return self.render(chat)
        except Runaway:
            raise
        except InputError:
            return ""

    def render_each(self, chats: list[Chat]) -> list[str | InputError]:
        """Each one's text, up to and including the first error."""
        if not self.sources or not chats:
            return ["".join(m.get("content") or "" for m in chat.messages) for chat in chats]
        if isinstance(in_parts := self._needs_parts, Runaway):
            return [Runaway(*in_parts.args)]
        texts = RENDERER.render([self._arguments(chat, in_parts) for chat in chats])
        return [
            _without_empty_thought(text, chat) if isinstance(text, str) else text
            for text, chat in zip(texts, chats, strict=False)
        ]

    @cached_property
    def _needs_parts(self) -> bool | Runaway:
        """A vision model's template may skip content that is not a list of parts.

        A template that exceeds its limits on this simplest of conversations is not run again.
        """
        asked = Chat([{"role": "user", "content": mark(0)}])
        for in_parts in (False, True):
            [text] = RENDERER.render([self._arguments(asked, in_parts)])
            if isinstance(text, Runaway):
                return text
            if isinstance(text, str) and mark(0) in text:
                return in_parts
        return False

    def _arguments(self, chat: Chat, in_parts: bool) -> Arguments:
        given = {k: v for k, v in (chat.variables or {}).items() if k not in NOT_VARIABLES}
        arguments: dict[str, Any] = {"add_generation_prompt": True, **self._variables, **given}
        if chat.tools:
            arguments["tools"] = chat.tools
        if chat.messages and isinstance(chat.messages[-1].get("content"), Prefill):
            arguments |= {"add_generation_prompt": False, "continue_final_message": True}
        if not chat.opens_reply:
            arguments["add_generation_prompt"] = False
        name = "tool_use" if arguments.get("tools") and "tool_use" in self.sources else "default"
        messages = [*map(_in_parts, chat.messages)] if in_parts else chat.messages
        return arguments | {"conversations": [messages], "chat_template": self._dated[name]}


def _without_empty_thought(text: str, chat: Chat) -> str:
    """Templates take a prefill's unclosed thought for an answer, and put an empty thought first."""
    prefill = prefill_of(chat.messages).strip()
    if not (prefill.startswith(THINK) and opens_thought("", prefill)):
        return text
    before, found, after = text.rpartition(prefill)
    has_thought = any(map(chat.messages[-1].get, ("reasoning_content", "reasoning", "thinking")))
    if has_thought or not before.rstrip().endswith(END_THINK):
        return text
    before = before.rstrip().removesuffix(END_THINK)  # GLM's empty thought is this tag alone.
    if before.rstrip().endswith(THINK):
        before = before.rstrip().removesuffix(THINK)
    return before + found + after


def _in_parts(message: Message) -> Message:
    content = message.get("content", "")
    parts = [{"type": "text", "text": content}] if isinstance(content, str) else content
    return message | {"content": parts}


def with_fixed_date(source: str) -> str:
    return _TODAY.sub(lambda call: repr(_FIXED_DATE.strftime(call[2])), source)
