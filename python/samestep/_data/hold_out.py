"""Chooses the rows of the training datasets that are held out for validation."""

import hashlib
import json
import math
from collections.abc import Callable
from functools import cache
from typing import Any, Generic, Literal, NamedTuple, Protocol, TypeVar

import numpy as np
from numpy.typing import NDArray

from samestep._data.messages import read_messages
from samestep._errors import InputError

RowIndices = NDArray[np.int64]
Questions = NDArray[np.uint64]  # For each row, a digest that rows with one question share.
# Whether distinct questions or rows are held out. Runs that began in format 1 held out rows.
SplitBy = Literal["question", "row"]


class _Dataset(Protocol):
    name: str

    def __hash__(self) -> int: ...
    def __len__(self) -> int: ...
    def place(self, index: int) -> str: ...


_Rows = TypeVar("_Rows", bound=_Dataset)


class Selection(NamedTuple, Generic[_Rows]):
    source: _Rows
    rows: RowIndices
    repeat: int


def draw_rows(count: int, size: float, seed: int) -> RowIndices:
    """Draws as `datasets`' train_test_split does, so that NeMo RL holds out the same rows."""
    drawn = math.ceil(size * count) if size < 1 else int(size)
    return np.random.default_rng(seed).permutation(count)[:drawn]


def seed_of(entry: dict[str, Any], run_seed: int) -> int:
    return run_seed if entry.get("seed") is None else int(entry["seed"])


class HoldOut(Generic[_Rows]):
    """Splits rows before any is skipped, so that no limit or tokenizer changes the split."""

    def __init__(self, questions_of: Callable[[_Rows], Questions], split_by: SplitBy) -> None:
        self.notices: list[str] = []
        self._questions_of, self._split_by = cache(questions_of), split_by
        self._train: list[Selection[_Rows]] = []
        self._drawn: list[Selection[_Rows]] = []
        self._given: list[Selection[_Rows]] = []

    def add_train(self, source: _Rows, entry: dict[str, Any], seed: int) -> None:
        rows = np.arange(len(source))
        if size := entry.get("split_validation_size"):
            drawn = self._draw(source, size, seed)
            self._drawn.append(Selection(source, drawn, 1))
            rows = np.setdiff1d(rows, drawn)
        self._train.append(Selection(source, rows, entry.get("repeat") or 1))

    def add_validation(self, source: _Rows, entry: dict[str, Any]) -> None:
        self._given.append(Selection(source, np.arange(len(source)), entry.get("repeat") or 1))

    def finish(self) -> tuple[list[Selection[_Rows]], list[Selection[_Rows]]]:
        """The training rows, in their files' order, and the validation rows."""
        if self._drawn and self._split_by == "question":
            drawn = self._questions_in(self._drawn)
            self._train = [self._without(drawn, selection) for selection in self._train]
        if held_out := self._drawn + self._given:
            self._note_overlap(held_out)
        return self._train, held_out

    def _draw(self, source: _Rows, size: float, seed: int) -> RowIndices:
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

    def _without(self, questions: Questions, selection: Selection[_Rows]) -> Selection[_Rows]:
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

    def _note_overlap(self, held_out: list[Selection[_Rows]]) -> None:
        seen = np.isin(self._questions_in(held_out), self._questions_in(self._train))
        if seen.any():
            self.notices.append(
                f"{seen.sum():,} of the {len(seen):,} validation prompts are in the training data "
                "too, so they do not measure what the model can do on new ones."
            )

    def _questions_in(self, selections: list[Selection[_Rows]]) -> Questions:
        return np.concatenate([self._questions_of(x.source)[x.rows] for x in selections])


def are_all_alike(questions: Questions) -> bool:
    """If all rows have one prompt, it must be their other columns that tell them apart."""
    return len(questions) > 1 and bool((questions == questions[0]).all())


def wording(question: Any) -> list[str]:
    """What a row asks, whatever its case and spacing, and without any reply that follows."""
    messages = read_messages(question) if isinstance(question, list) else [{"content": question}]
    if messages[-1].get("role") == "assistant":
        messages.pop()
    return [" ".join(str(message.get("content", "")).casefold().split()) for message in messages]


def digest(value: Any) -> int:
    text = json.dumps(value, sort_keys=True, default=str)
    return int.from_bytes(hashlib.blake2b(text.encode(), digest_size=8).digest())
