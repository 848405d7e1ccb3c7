"""The rows of a split as tokenised prompts."""

import bisect
import math
from array import array
from collections import deque
from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from samestep._data.examples import Example
from samestep._data.hold_out import Selection
from samestep._data.sources import Source
from samestep._errors import InputError
from samestep._text import Chat, Text

# Encoding takes a hundred times a text's size in memory, so a huge prompt is not encoded.
_ALWAYS_ENCODED = 1 << 20
_MAX_CHARS_A_TOKEN = 128


class PromptSet:
    """Tokenised prompts: prompt i is `tokens[offsets[i] : offsets[i + 1]]`."""

    def __init__(
        self, selections: list[Selection[Source]], text: Text, max_prompt_tokens: int
    ) -> None:
        self.notices: list[str] = []
        self._sources = [selection.source for selection in selections]
        self._starts: list[int] = []  # The index of each source's first prompt.
        self._rows = array("q")
        self._tokens, self._lengths = array("i"), array("q")
        for selection in selections:
            self._add(selection, text, max_prompt_tokens)

        self.tokens: NDArray[np.int32] = np.frombuffer(self._tokens, np.int32)
        self.offsets: NDArray[np.int64] = np.insert(np.cumsum(self._lengths, dtype=np.int64), 0, 0)

    def __len__(self) -> int:
        return len(self._rows)

    def example(self, index: int) -> Example:
        return self._source_of(index).example(self._rows[index])

    def messages(self, index: int) -> list[dict[str, Any]]:
        """The row's conversation, as it goes to the chat template."""
        return self._source_of(index).row_format.conversation(self.example(index).prompt)

    def representatives(self) -> list[Example]:
        """An example from each dataset. Between them they show every environment and column."""
        return [self.example(start) for start in self._starts]

    def origins(self) -> list[tuple[Source, NDArray[np.int64]]]:
        """Each dataset, with the indices of the rows that became prompts, in order."""
        return [*zip(self._sources, np.split(np.array(self._rows), self._starts[1:]), strict=True)]

    def _source_of(self, index: int) -> Source:
        return self._sources[bisect.bisect_right(self._starts, index % len(self)) - 1]

    def _add(self, selection: Selection[Source], text: Text, limit: int) -> None:
        source, rows, repeat = selection
        start, first_token = len(self), len(self._tokens)
        self._starts.append(start)
        overlong = []
        for row, ids in _encode(source, rows, text, limit):
            if ids is None or len(ids) > limit:
                overlong.append((math.inf if ids is None else len(ids), row))
                continue
            self._rows.append(row)
            self._lengths.append(len(ids))
            self._tokens.fromlist(ids)

        if len(overlong) == len(rows):
            raise InputError(
                f"{source.name}: every prompt is longer than {limit} tokens; the shortest has "
                f"{describe_length(min(overlong)[0])}. Raise policy.max_total_sequence_length and "
                "data.max_input_seq_length."
            )
        if overlong:
            length, row = max(overlong)
            self.notices.append(
                f"Skipped {len(overlong):,} of {len(rows):,} prompts for being longer than "
                f"{limit} tokens. The longest has {describe_length(length)}: {source.place(row)}."
            )
        if repeat > 1:
            self._rows += self._rows[start:] * (repeat - 1)
            self._lengths += self._lengths[start:] * (repeat - 1)
            self._tokens += self._tokens[first_token:] * (repeat - 1)


def describe_length(tokens: float) -> str:
    return f"{tokens:,}" if math.isfinite(tokens) else f"over {_ALWAYS_ENCODED:,} characters"


def _encode(
    source: Source, rows: NDArray[np.int64], text: Text, limit: int
) -> Iterator[tuple[int, list[int] | None]]:
    """Each row's index with its tokens, or with None if they would be far more than `limit`."""
    waiting: deque[int] = deque()  # Rows that have gone into a batch, and not yet come out.
    far_too_long: list[int] = []

    def chats() -> Iterator[Chat]:
        for row in map(int, rows):
            waiting.append(row)
            chat = source.row_format.chat(source.example(row))
            if count_chars(chat) > most_chars(limit):
                far_too_long.append(waiting.pop())
            else:
                yield chat

    try:
        for ids in text.encode_chats(chats()):
            if not ids:
                raise InputError("the prompt has no tokens. Check the chat template.")
            yield waiting.popleft(), ids
    except InputError as error:
        raise InputError(f"{source.place(waiting[0])}: {error}") from error
    yield from ((row, None) for row in far_too_long)


def most_chars(limit: int) -> int:
    """A text with more is taken to have more than `limit` tokens."""
    return max(_ALWAYS_ENCODED, _MAX_CHARS_A_TOKEN * limit)


def count_chars(chat: Chat) -> int:
    """Counts only what every template shows. One may leave out a thought, for example."""
    parts = [chat.tools, *(message.get("tool_calls") for message in chat.messages)]
    calls_and_tools = sum(len(str(part)) for part in parts if part)
    return calls_and_tools + sum(len(message.get("content", "")) for message in chat.messages)
