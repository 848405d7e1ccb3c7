"""Tokenizers and chat templates. Every command encodes text here, so all get the same ids."""

from samestep._text.chats import Chat, Message, Prefill, Prompt, TrustedText
from samestep._text.files import MAX_TEMPLATE_CHARS, has_tokenizer
from samestep._text.masks import Passage
from samestep._text.template import NOT_VARIABLES
from samestep._text.text import Text

__all__ = [
    "MAX_TEMPLATE_CHARS",
    "NOT_VARIABLES",
    "Chat",
    "Message",
    "Passage",
    "Prefill",
    "Prompt",
    "Text",
    "TrustedText",
    "has_tokenizer",
]
