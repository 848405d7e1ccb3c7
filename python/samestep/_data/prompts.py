"""The rows of a split as tokenised prompts."""

import bisect
import hashlib
import math
from array import array
from collections import deque
from collections.abc import Iterator
from functools import partial
from itertools import accumulate
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from samestep._data.examples import Example, RowFormat
from samestep._data.gym import GymRowFormat
from samestep._data.hold_out import Selection
from samestep._data.rows import Row
from samestep._data.sources import Source
from samestep._data.workers import map_batches
from samestep._errors import InputError
from samestep._text import Chat, Text

# Encoding takes a hundred times a text's size in memory, so a huge prompt is not encoded.
_ALWAYS_ENCODED = 1 << 20
_MAX_CHARS_A_TOKEN = 128


class _Part(NamedTuple):
    """The prompts of one dataset."""

    rows: NDArray[np.int64]
    lengths: NDArray[np.int64]
    tokens: NDArray[np.int32]


class PromptSet:
    """Tokenised prompts: prompt i is `tokens[offsets[i] : offsets[i + 1]]`."""

    def __init__(
        self, selections: list[Selection[Source]], text: Text, max_prompt_tokens: int
    ) -> None:
        self.notices: list[str] = []
        self._sources = [selection.source for selection in selections]
        parts = [self._select(selection, text, max_prompt_tokens) for selection in selections]
        self._starts = [0, *accumulate(len(part.rows) for part in parts[:-1])]
        self._rows = np.concatenate([part.rows for part in parts])
        # One dataset's tokens stay mapped.
        tokens = [part.tokens for part in parts]
        self.tokens: NDArray[np.int32] = np.concatenate(tokens) if tokens[1:] else tokens[0]
        lengths = np.concatenate([part.lengths for part in parts])
        self.offsets: NDArray[np.int64] = np.insert(np.cumsum(lengths), 0, 0)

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
        return [*zip(self._sources, np.split(self._rows, self._starts[1:]), strict=True)]

    def _source_of(self, index: int) -> Source:
        return self._sources[bisect.bisect_right(self._starts, index % len(self)) - 1]

    def _select(self, selection: Selection[Source], text: Text, limit: int) -> _Part:
        source, rows, repeat = selection[0], np.asarray(selection.rows), selection.repeat
        inputs = (
            (text.digest(), limit, hashlib.sha256(rows.data).hexdigest()) if source.cache else ()
        )
        lengths, tokens = source.remember(2, partial(_encode, source, rows, text, limit), *inputs)
        fits = lengths <= limit
        if not fits.any():
            raise InputError(
                f"{source.name}: every prompt is longer than {limit} tokens; the shortest has "
                f"{describe_length(lengths.min())}. Raise policy.max_total_sequence_length and "
                "data.max_input_seq_length."
            )
        if not fits.all():
            longest = rows[lengths == lengths.max()].max()
            self.notices.append(
                f"Skipped {(~fits).sum():,} of {len(rows):,} prompts for being longer than "
                f"{limit} tokens. The longest has {describe_length(lengths.max())}: "
                f"{source.place(longest)}."
            )
        kept: list[NDArray[Any]] = [rows[fits], lengths[fits].astype(np.int64), tokens]
        return _Part(*(np.tile(each, repeat) if repeat > 1 else each for each in kept))


def describe_length(tokens: float) -> str:
    return f"{tokens:,.0f}" if math.isfinite(tokens) else f"over {_ALWAYS_ENCODED:,} characters"


def _encode(
    source: Source, rows: NDArray[np.int64], text: Text, limit: int
) -> tuple[NDArray[np.float64], NDArray[np.int32]]:
    """Every row's length, infinite if it is far above `limit`, and the tokens of those within."""
    placed = ((source.place(row), source.filled_row(row)) for row in rows.tolist())
    lengths, tokens = array("d"), array("i")
    for batch in map_batches(partial(_encode_batch, source.row_format, limit), placed, text):
        lengths += batch[0]
        tokens += batch[1]
    return np.frombuffer(lengths), np.frombuffer(tokens, np.int32)


def _encode_batch(
    row_format: RowFormat | GymRowFormat, limit: int, batch: list[tuple[str, Row]], text: Text
) -> tuple["array[float]", "array[int]"]:
    lengths, tokens = array("d", [math.inf] * len(batch)), array("i")
    waiting: deque[int] = deque()  # Rows that have gone to the template, and not yet come out.

    def chats() -> Iterator[Chat]:
        for index, (_, row) in enumerate(batch):
            waiting.append(index)
            chat = row_format.chat(row_format.example(row))
            if count_chars(chat) > most_chars(limit):
                waiting.pop()
            else:
                yield chat

    try:
        for ids in text.encode_chats(chats()):
            if not ids:
                raise InputError("the prompt has no tokens. Check the chat template.")
            lengths[waiting.popleft()] = len(ids)
            tokens.fromlist(ids if len(ids) <= limit else [])
    except InputError as error:
        raise InputError(f"{batch[waiting[0]][0]}: {error}") from error
    return lengths, tokens


def most_chars(limit: int) -> int:
    """A text with more is taken to have more than `limit` tokens."""
    return max(_ALWAYS_ENCODED, _MAX_CHARS_A_TOKEN * limit)


def count_chars(chat: Chat) -> int:
    """Counts only what every template shows. One may leave out a thought, for example."""
    parts = [chat.tools, *(message.get("tool_calls") for message in chat.messages)]
    calls_and_tools = sum(len(str(part)) for part in parts if part)
    return calls_and_tools + sum(len(message.get("content", "")) for message in chat.messages)
