"""Turns rows into token ids with their loss mask."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial
from itertools import chain
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from samestep._data.demonstrations.shapes import Demonstration, Shape
from samestep._data.hold_out import digest
from samestep._data.prompts import count_chars
from samestep._data.rows import NumberedRows, Row, is_blank
from samestep._data.workers import map_batches
from samestep._errors import InputError
from samestep._text import Chat, Passage, Text

# What is kept of a row besides its tokens. Its sequences lie end to end.
RECORD = np.dtype(
    [("number", "<i8"), ("row", "<u8"), ("question", "<u8"), ("lengths", "<i4", 2), ("flags", "u1")]
)
TIE, FAR_TOO_LONG, LOST_THOUGHT = 1, 2, 4

_THOUGHT_KEYS = "reasoning_content", "reasoning", "thinking"

_Batch = list[tuple[int, Row]]


class Tokenised(NamedTuple):
    records: NDArray[Any]
    tokens: NDArray[np.int32]


@dataclass(frozen=True)
class Tokeniser:
    shape: Shape
    add_bos: bool
    add_eos: bool
    add_generation_prompt: bool
    most_chars: int

    def settings(self) -> tuple[Any, ...]:
        """As plain values, which are the same in every process."""
        shape = replace(self.shape, adapter=dict)
        return repr(replace(self, shape=shape)), self.shape.adapter.__name__

    def run(self, rows: NumberedRows, text: Text, place: str) -> Iterator[Tokenised]:
        """A batch at a time, in order. `place` comes before a row's number in a message."""
        filled = (each for each in rows if not all(map(is_blank, each[1].values())))
        return map_batches(partial(self.batch, place), filled, text)

    def batch(self, place: str, batch: _Batch, text: Text) -> Tokenised:
        records, tokens = [], list[int]()
        for number, row in batch:
            try:
                read = self.shape.read(row)
                sequences, flags = self._encode(read, text)
            except InputError as error:
                raise InputError(f"{place} {number}: {error}") from None
            lengths = [*map(len, sequences), 0, 0][:2]
            records.append((number, digest(row), digest(read.question), lengths, flags))
            tokens += chain(*sequences)
        return Tokenised(np.array(records, RECORD), np.array(tokens, np.int32))

    def _encode(self, read: Demonstration, text: Text) -> tuple[list[list[int]], int]:
        if read.sequences[1:] == read.sequences[:1]:
            return [], TIE
        sequences, flags = [], 0
        for each in read.sequences:
            if (count_chars(each) if isinstance(each, Chat) else len(each.text)) > self.most_chars:
                return [], FAR_TOO_LONG
            add_bos = self.add_bos
            if isinstance(each, Chat):
                passage = text.render_turns(each, self.add_generation_prompt)
                flags |= LOST_THOUGHT * _lacks_thought(passage, each)
                add_bos &= not text.is_models_template  # It writes BOS if the model wants it.
            else:
                passage = each
            sequences.append(text.encode_passage(passage, add_bos, self.add_eos))
        return sequences, flags


def _lacks_thought(passage: Passage, chat: Chat) -> bool:
    """Whether the template has left out the last turn's reasoning, as some do."""
    last = chat.messages[-1]
    inline, closed, _ = last.get("content", "").partition("</think>")
    thought = next(filter(None, map(last.get, _THOUGHT_KEYS)), inline if closed else "")
    words = str(thought).rpartition("<think>")[2].partition("<")[0].strip()[:40]
    return words not in passage.text[passage.spans[-1][0] :]
