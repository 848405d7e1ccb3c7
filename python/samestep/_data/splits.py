"""Divides the datasets into training and validation prompts."""

import hashlib
import json
import math
from typing import Any, Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray

from samestep._core.paths import Locate
from samestep._data.examples import RowFormat
from samestep._data.messages import read_messages
from samestep._data.prompts import PromptSet, Selection
from samestep._data.sources import Source
from samestep._errors import InputError
from samestep._text import Text

RowIndices = NDArray[np.int64]
Questions = NDArray[np.uint64]  # For each row, a digest that rows with one question share.
# Whether distinct questions or rows are held out. Runs that began in format 1 held out rows.
SplitBy = Literal["question", "row"]


class Splits(NamedTuple):
    train: PromptSet
    validation: PromptSet | None
    notices: list[str]

    def prompt_lengths(self) -> NDArray[np.int64]:
        sets = filter(None, (self.train, self.validation))
        return np.concatenate([np.diff(prompts.offsets) for prompts in sets])


def load_splits(
    data: dict[str, Any],
    text: Text,
    *,
    max_prompt_tokens: int,
    seed: int,
    locate: Locate,
    split_by: SplitBy = "question",
) -> Splits:
    """Reads and checks every row of `data["train"]` and `data["validation"]`."""
    hold_out = _HoldOut(data.get("hidden_state", ()), split_by)
    for index, entry in enumerate(data["train"]):
        own_seed = _seed_of(entry, seed)
        hold_out.add_train(Source(entry, locate, own_seed, stream=2 * index), entry, own_seed)
    for index, entry in enumerate(data["validation"]):
        hold_out.add_validation(Source(entry, locate, _seed_of(entry, seed), 2 * index + 1), entry)
    train, held_out = hold_out.finish()

    sources = dict.fromkeys(selection.source for selection in train + held_out)
    prompts = PromptSet(train, text, max_prompt_tokens)
    notices = [notice for source in sources for notice in source.notices()]
    notices += hold_out.notices + prompts.notices
    if not held_out:
        return Splits(prompts, None, notices)
    validation = PromptSet(held_out, text, max_prompt_tokens)
    notices += [f"Validation: {notice}" for notice in validation.notices]
    return Splits(prompts, validation, notices)


def draw_rows(count: int, size: float, seed: int) -> RowIndices:
    """Draws as `datasets`' train_test_split does, so that NeMo RL holds out the same rows."""
    drawn = math.ceil(size * count) if size < 1 else int(size)
    return np.random.default_rng(seed).permutation(count)[:drawn]


def _seed_of(entry: dict[str, Any], run_seed: int) -> int:
    return run_seed if entry.get("seed") is None else int(entry["seed"])


class _HoldOut:
    """Splits rows before tokenising them, so that no length limit or tokenizer changes the split.

    In the environments of `hidden_state`, any column may define the problem. There, two rows count
    as the same question only if all their columns are equal.
    """

    def __init__(self, hidden_state: list[str], split_by: SplitBy) -> None:
        self.notices: list[str] = []
        self._hidden_state, self._split_by = hidden_state, split_by
        self._train: list[Selection] = []
        self._drawn: list[Selection] = []
        self._given: list[Selection] = []
        self._questions: dict[Source, Questions] = {}

    def add_train(self, source: Source, entry: dict[str, Any], seed: int) -> None:
        rows = np.arange(len(source))
        if size := entry.get("split_validation_size"):
            drawn = self._draw(source, size, seed)
            self._drawn.append(Selection(source, drawn, 1))
            rows = np.setdiff1d(rows, drawn)
        self._train.append(Selection(source, rows, entry.get("repeat") or 1))

    def add_validation(self, source: Source, entry: dict[str, Any]) -> None:
        self._given.append(Selection(source, np.arange(len(source)), entry.get("repeat") or 1))

    def finish(self) -> tuple[list[Selection], list[Selection]]:
        """The training rows, in their files' order, and the validation rows."""
        if self._drawn and self._split_by == "question":
            drawn = self._questions_in(self._drawn)
            self._train = [self._without(drawn, selection) for selection in self._train]
        if held_out := self._drawn + self._given:
            self._note_overlap(held_out)
        return self._train, held_out

    def _draw(self, source: Source, size: float, seed: int) -> RowIndices:
        candidates = np.arange(len(source))
        if self._split_by == "question":
            candidates = np.sort(np.unique(self._questions_of(source), return_index=True)[1])
        drawn = draw_rows(len(candidates), size, seed)
        if size < 0 or len(drawn) == len(candidates):
            distinct = f" with {len(candidates)} questions" * (len(candidates) < len(source))
            raise InputError(
                f"{source.name}: split_validation_size {size} cannot be taken from {len(source)} "
                f"rows{distinct} and leave some to train on. Give a smaller fraction or count."
            )
        return candidates[drawn]

    def _without(self, questions: Questions, selection: Selection) -> Selection:
        source, rows, _ = selection
        repeats = np.isin(self._questions_of(source)[rows], questions)
        if repeats.all():
            raise InputError(
                f"{source.name}: all its questions are held out for validation. "
                "Lower split_validation_size."
            )
        if repeats.any():
            self.notices.append(
                f"Left out {repeats.sum():,} rows that repeat a held-out question. "
                f"The first is {source.place(rows[repeats][0])}."
            )
        return selection._replace(rows=rows[~repeats])

    def _note_overlap(self, held_out: list[Selection]) -> None:
        seen = np.isin(self._questions_in(held_out), self._questions_in(self._train))
        if seen.any():
            self.notices.append(
                f"{seen.sum():,} of the {len(seen):,} validation prompts are in the training data "
                "too, so they do not measure what the model can do on new ones."
            )

    def _questions_in(self, selections: list[Selection]) -> Questions:
        return np.concatenate([self._questions_of(x.source)[x.rows] for x in selections])

    def _questions_of(self, source: Source) -> Questions:
        if source not in self._questions:
            by_columns = source.row_format.env_name in self._hidden_state
            self._questions[source] = _find_questions(source, by_columns)
        return self._questions[source]


def _find_questions(source: Source, by_columns: bool) -> Questions:
    rows, row_format = map(source.row, range(len(source))), source.row_format
    if by_columns or not isinstance(row_format, RowFormat):
        return np.fromiter(map(_digest, rows), np.uint64)
    questions = np.fromiter(
        (_digest(_wording(row_format.question(row))) for row in rows), np.uint64
    )
    # If all rows have one prompt, it must be their other columns that tell them apart.
    all_alike = len(questions) > 1 and (questions == questions[0]).all()
    return _find_questions(source, by_columns=True) if all_alike else questions


def _wording(question: Any) -> list[str]:
    """What a row asks, whatever its case and spacing, and without any reply that follows."""
    messages = read_messages(question) if isinstance(question, list) else [{"content": question}]
    if messages[-1].get("role") == "assistant":
        messages.pop()
    return [" ".join(str(message.get("content", "")).casefold().split()) for message in messages]


def _digest(value: Any) -> int:
    text = json.dumps(value, sort_keys=True, default=str)
    return int.from_bytes(hashlib.blake2b(text.encode(), digest_size=8).digest())
