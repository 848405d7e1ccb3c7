"""Turns rows into token ids with their loss mask, in child processes if there are many."""

import os
from collections import deque
from collections.abc import Iterator
from contextlib import ExitStack, suppress
from dataclasses import dataclass, replace
from itertools import chain, islice
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from samestep._core.cores import count_cores
from samestep._core.terminal import print_notice
from samestep._data.demonstrations.shapes import Demonstration, Shape
from samestep._data.hold_out import digest
from samestep._data.prompts import count_chars
from samestep._data.rows import NumberedRows, Row, is_blank
from samestep._errors import InputError, RunError
from samestep._processes import Channel, Child, ChildExited
from samestep._text import Chat, Passage, Text

# What is kept of a row besides its tokens. Its sequences lie end to end.
RECORD = np.dtype(
    [("number", "<i8"), ("row", "<u8"), ("question", "<u8"), ("lengths", "<i4", 2), ("flags", "u1")]
)
TIE, FAR_TOO_LONG, LOST_THOUGHT = 1, 2, 4

_BATCH_ROWS = 256
_BATCHES_ALONE = 16  # Children take about this long to start.
_MOST_CHILDREN = 16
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
        batches = iter(lambda: list(islice(filled, _BATCH_ROWS)), [])
        for batch in islice(batches, _BATCHES_ALONE):
            yield self.batch(batch, text, place)
        if first := next(batches, None):
            print_notice("Tokenising the dataset. Later runs will find it in the cache.")
            yield from _in_children((self, text.arguments, place), chain([first], batches))

    def batch(self, batch: _Batch, text: Text, place: str) -> Tokenised:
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


def _in_children(job: tuple[Any, ...], batches: Iterator[_Batch]) -> Iterator[Tokenised]:
    env = os.environ | {"TOKENIZERS_PARALLELISM": "false", "OPENBLAS_NUM_THREADS": "1"}
    busy: deque[Child] = deque()
    with ExitStack() as stack:
        for batch in batches:
            if len(busy) < min(count_cores(), _MOST_CHILDREN):
                child = Child(f"{__name__}:serve", has_channel=True, env=env)
                stack.callback(child.stop)
                _send(child, job)
                _send(child, batch)
            else:
                done = _receive(child := busy.popleft())
                _send(child, batch)
                yield done
            busy.append(child)
        yield from map(_receive, busy)


def _send(child: Child, message: Any) -> None:
    with suppress(OSError):  # If it has gone, receiving says how.
        child.channel.send(message)


def _receive(child: Child) -> Tokenised:
    try:
        result: Tokenised | Exception = child.receive()
    except ChildExited as exited:
        raise RunError(f"A process that tokenises ended with status {exited.status}.") from None
    if isinstance(result, Exception):
        raise result
    return result


def serve(parent: Channel) -> None:
    """Runs in a child."""
    tokeniser, arguments, place = parent.recv()
    text = Text(*arguments)
    while True:
        batch = parent.recv()
        try:
            parent.send(tokeniser.batch(batch, text, place))
        except (InputError, RunError) as error:
            parent.send(error)
