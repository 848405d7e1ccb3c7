"""Divides the datasets into training and validation prompts."""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from samestep._core.paths import Locate
from samestep._data.examples import RowFormat
from samestep._data.hold_out import (
    HoldOut,
    Questions,
    SplitBy,
    are_all_alike,
    digest,
    seed_of,
    wording,
)
from samestep._data.prompts import PromptSet
from samestep._data.sources import Source
from samestep._text import Text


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

    def questions_of(source: Source) -> Questions:
        """With hidden state any column may define the problem, so whole rows are compared."""
        by_columns = source.row_format.env_name in data.get("hidden_state", ())
        return source.remember(1, lambda: (_find_questions(source, by_columns),), by_columns)[0]

    hold_out = HoldOut(questions_of, split_by)
    for index, entry in enumerate(data["train"]):
        own_seed = seed_of(entry, seed)
        hold_out.add_train(Source(entry, locate, own_seed, stream=2 * index), entry, own_seed)
    for index, entry in enumerate(data["validation"]):
        hold_out.add_validation(Source(entry, locate, seed_of(entry, seed), 2 * index + 1), entry)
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


def _find_questions(source: Source, by_columns: bool) -> Questions:
    rows, row_format = map(source.row, range(len(source))), source.row_format
    if by_columns or not isinstance(row_format, RowFormat):
        return np.fromiter(map(digest, rows), np.uint64)
    questions = np.fromiter((digest(wording(row_format.question(row))) for row in rows), np.uint64)
    return _find_questions(source, by_columns=True) if are_all_alike(questions) else questions
