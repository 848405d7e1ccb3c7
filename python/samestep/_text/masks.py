"""Finds the assistant's turns in what a chat template writes, for a loss to be taken on them.

The conversation is rendered whole, as a template may treat earlier turns differently from the last.
Marks in the messages on either side of a turn show where it lies. It begins after the generation
prompt, and ends with the tag at which a sampler would stop.
"""

import re
from functools import cached_property
from itertools import groupby
from os.path import commonprefix
from typing import NamedTuple

from samestep._errors import InputError
from samestep._text.chats import NONCE, Chat, Message, mark
from samestep._text.template import ChatTemplate
from samestep._text.tool_messages import calls_of, text_of
from samestep._text.turns import TAG, TAG_OR_CHARACTER

Span = tuple[int, int]

_MARK = re.compile(rf"{NONCE}9(\d{{6}})")


class Passage(NamedTuple):
    text: str
    spans: list[Span]  # The characters to train on, in order.

    def ending_with(self, eos: str) -> "Passage":
        """A base model stops only at its EOS, so it must learn to write that too."""
        *earlier, (begin, end) = self.spans
        if self.text.endswith(eos, begin, end):
            return self
        text = self.text.rstrip() if self.text.rstrip().endswith(eos) else self.text + eos
        return Passage(text, [*earlier, (begin, len(text))])


class _Endings(NamedTuple):
    tags: set[str]  # That end a turn without calls.
    header: str  # Of the user's message that follows.
    closes_last_turn: bool  # If not, a turn ends with the tag that opens the next, as in GLM.


def is_trained(message: Message) -> bool:
    """OpenAI's format leaves a message out of the loss by a weight of 0."""
    return message.get("role") == "assistant" and message.get("weight") != 0


class TurnFinder:
    def __init__(self, template: ChatTemplate, eos: str | None) -> None:
        self._template, self._eos = template, eos

    def render(self, chat: Chat, skips_headers: bool) -> Passage:
        """The last message must be one to train on, and the first must not."""
        turns = _turns(chat.messages)
        marked = [*chat.messages]
        for at in {at for first, end in turns for at in (first - 1, end)} - {len(marked)}:
            marked[at] = _marked(marked[at], at)
        chats = [Chat(x, chat.tools, chat.variables, False) for x in (chat.messages, marked)]
        chats += [Chat(marked[:at], chat.tools, chat.variables, skips_headers) for at, _ in turns]
        text, with_marks, *openings = self._render_all(chats)
        places = _places(with_marks, text, turns, len(marked))
        spans = []
        for (first, end), opening in zip(turns, openings, strict=True):
            begin, limit = places[2 * first - 1], places[2 * end]
            begin += _shared(opening.rpartition(mark(2 * first - 1))[2], text[begin:limit])
            so_far = Chat(chat.messages[:end], chat.tools, chat.variables, False)
            spans.append((begin, begin + self._length(text[begin:limit], so_far)))
        return Passage(text, spans)

    def _render_all(self, chats: list[Chat]) -> list[str]:
        texts = []
        for text in self._template.render_each(chats):
            if isinstance(text, InputError):
                raise text
            texts.append(text)
        return texts

    def _length(self, text: str, so_far: Chat) -> int:
        """Of the turn that `text` begins with, and `so_far` ends with."""
        tags, header, closes_last_turn = self._endings
        has_calls = bool(calls_of(so_far.messages[-1]))
        if has_calls:  # It may have a tag of its own, such as <|call|>.
            tags = tags | {*TAG.findall(self._template.render(so_far))[-1:]}
        end = max((text.rindex(tag) + len(tag) for tag in tags if tag in text), default=0)
        if end and has_calls and not closes_last_turn and (opener := TAG.search(text, end)):
            return opener.end()
        return end or len(text.removesuffix(header))

    @cached_property
    def _endings(self) -> _Endings:
        asked, answered = (
            {"role": "user", "content": mark(0)},
            {"role": "assistant", "content": mark(1)},
        )
        last, middle = (
            self._template.attempt(Chat(messages, opens_reply=False))
            .rpartition(mark(1))[2]
            .partition(mark(0))[0]
            for messages in ([asked, answered], [asked, answered, asked])
        )
        tags = {tag for tail in (last, middle) for tag in TAG.findall(tail)[:1]}
        if self._eos and self._eos in middle:
            tags = {self._eos}
        return _Endings(tags, middle[_shared(last, middle) :], bool(TAG.search(last)))


def _turns(messages: list[Message]) -> list[Span]:
    """Each run of messages to train on."""
    runs = groupby(range(len(messages)), lambda at: is_trained(messages[at]))
    indices = [[*run] for trained, run in runs if trained]
    return [(run[0], run[-1] + 1) for run in indices]


def _marked(message: Message, at: int) -> Message:
    """The marks go inside any white space, which the template may trim."""
    text = text_of(message)
    begin = len(text) - len(text.lstrip())
    end = max(len(text.rstrip()), begin)
    parts = text[:begin], mark(2 * at), text[begin:end], mark(2 * at + 1), text[end:]
    return message | {"content": "".join(parts)}


def _places(with_marks: str, text: str, turns: list[Span], messages: int) -> dict[int, int]:
    """Where in `text` each mark would be, by its number."""
    pieces = _MARK.split(with_marks)
    places, at = {2 * messages: len(text)}, 0
    for before, number in zip(pieces[::2], pieces[1::2], strict=False):
        at += len(before)
        places[int(number)] = at
    order = [places.get(number, -1) for first, end in turns for number in (2 * first - 1, 2 * end)]
    if "".join(pieces[::2]) != text or -1 in order or order != sorted(order):
        raise InputError(
            "the chat template drops, moves or rewrites the messages around the assistant's, so "
            "those cannot be found. Give another as policy.tokenizer.chat_template."
        )
    return places


def _shared(first: str, second: str) -> int:
    """The length of their common beginning, which never ends inside a tag."""
    parts = [TAG_OR_CHARACTER.findall(text) for text in (first, second[: len(first) + 256])]
    return sum(map(len, commonprefix(parts)))  # noqa: RUF071 (these are no paths)
