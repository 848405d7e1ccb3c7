"""The training and validation rows of an SFT or DPO run."""

import bisect
import hashlib
import math
from itertools import accumulate
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from samestep._core.paths import Locate
from samestep._data.demonstrations import named
from samestep._data.demonstrations.dataset import CachedDataset
from samestep._data.demonstrations.shapes import Shape
from samestep._data.demonstrations.tokenising import FAR_TOO_LONG, LOST_THOUGHT, TIE, Tokeniser
from samestep._data.hold_out import (
    HoldOut,
    Questions,
    RowIndices,
    Selection,
    are_all_alike,
    seed_of,
)
from samestep._data.prompts import describe_length, most_chars
from samestep._data.sources import open_rows, read_row_format
from samestep._errors import InputError
from samestep._text import Text


class DemonstrationSet:
    """The rows that are short enough. bindings/task.h looks its methods up by name."""

    def __init__(self, selections: list[Selection[CachedDataset]], limit: int) -> None:
        self.notices: list[str] = []
        self._parts = [(x.source, np.tile(self._usable(x, limit), x.repeat)) for x in selections]
        self._starts = [0, *accumulate(len(rows) for _, rows in self._parts)]

    def __len__(self) -> int:
        return self._starts[-1]

    def sequences(self, index: int) -> list[list[int]]:
        """One, or a chosen and a rejected one. A token to train on is given as ~id."""
        part = bisect.bisect_right(self._starts, index) - 1
        source, rows = self._parts[part]
        return source.sequences(rows[index - self._starts[part]])

    def largest_id(self) -> int:
        return max(source.largest_id for source, _ in self._parts)

    def lengths(self) -> NDArray[np.int64]:
        """Of each row's longer sequence."""
        return np.concatenate([_lengths(source, rows) for source, rows in self._parts])

    def origins(self) -> list[tuple[CachedDataset, RowIndices]]:
        return self._parts

    def digest(self) -> str:
        """Of every row of the datasets, as read."""
        parts = (source.records["row"].tobytes() for source, _ in self._parts)
        return hashlib.sha256(b"\n".join(parts)).hexdigest()

    def _usable(self, selection: Selection[CachedDataset], limit: int) -> RowIndices:
        source, rows, _ = selection
        flags = source.records["flags"][rows]
        lengths = np.where(flags & FAR_TOO_LONG, math.inf, _lengths(source, rows))
        is_long, is_tie = lengths > limit, flags & TIE > 0
        if is_long.all():
            raise InputError(
                f"{source.name}: every row is longer than {limit:,} tokens; the shortest has "
                f"{describe_length(lengths.min())}. Raise policy.max_total_sequence_length."
            )
        if is_long.any():
            self.notices.append(
                f"Skipped {is_long.sum():,} of {len(rows):,} rows for being longer than {limit:,} "
                f"tokens, which is policy.max_total_sequence_length or data.max_input_seq_length. "
                f"The longest has {describe_length(lengths.max())}: "
                f"{source.place(rows[lengths.argmax()])}."
            )
        if (is_long | is_tie).all():
            raise InputError(f"{source.name}: no row prefers one reply. Check chosen and rejected.")
        self._note(source, rows[is_tie], "are skipped, as they prefer neither reply")
        lost = rows[~is_long & (flags & LOST_THOUGHT > 0)]
        self._note(
            source, lost, "have reasoning that the chat template leaves out of the last turn"
        )
        usable: RowIndices = rows[~(is_long | is_tie)]
        return usable

    def _note(self, source: CachedDataset, rows: RowIndices, what: str) -> None:
        if len(rows):
            self.notices.append(f"{len(rows):,} rows {what}. The first is {source.place(rows[0])}.")


class DemonstrationSplits(NamedTuple):
    train: DemonstrationSet
    validation: DemonstrationSet | None
    notices: list[str]

    def prompt_lengths(self) -> NDArray[np.int64]:
        return np.concatenate([x.lengths() for x in (self.train, self.validation) if x])


def load_demonstrations(
    data: dict[str, Any], objective: str, text: Text, *, seed: int, locate: Locate
) -> DemonstrationSplits:
    """Reads and checks every row of `data["train"]` and `data["validation"]`, unless cached."""
    hold_out = HoldOut(_questions_of, "question")
    for entry in data["train"]:
        hold_out.add_train(_open(entry, data, objective, text, locate), entry, seed_of(entry, seed))
    for entry in data["validation"]:
        hold_out.add_validation(_open(entry, data, objective, text, locate), entry)
    train, held_out = hold_out.finish()
    rows = DemonstrationSet(train, data["max_input_seq_length"])
    validation = DemonstrationSet(held_out, data["max_input_seq_length"]) if held_out else None
    notices = [f"Validation: {notice}" for notice in validation.notices] if validation else []
    return DemonstrationSplits(rows, validation, hold_out.notices + rows.notices + notices)


def _open(
    entry: dict[str, Any], data: dict[str, Any], objective: str, text: Text, locate: Locate
) -> CachedDataset:
    known, adapter = named.look_up(objective, entry["dataset_name"])
    input_key = entry["input_key"] or entry["prompt_key"] or entry["chat_key"]
    row_format = read_row_format(entry | {"input_key": input_key}, known, locate)
    pair = entry["chosen_key"] or "chosen", entry["rejected_key"] or "rejected"
    shape = Shape(row_format, adapter, pair if objective == "dpo" else None, data["only_final"])
    limit = most_chars(data["max_input_seq_length"])
    tokeniser = Tokeniser(shape, **data["style"], most_chars=limit)
    name, opened = open_rows(entry, known, (*row_format.question_keys, *pair, "text"), locate)
    return CachedDataset(name, opened, entry["split"], tokeniser, text)


def _questions_of(source: CachedDataset) -> Questions:
    questions: Questions = source.records["question"]
    return source.records["row"] if are_all_alike(questions) else questions


def _lengths(source: CachedDataset, rows: RowIndices) -> NDArray[np.int64]:
    return np.asarray(source.records["lengths"][rows].max(1), np.int64)
