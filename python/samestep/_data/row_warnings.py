"""Warns of rows that can be read, but perhaps not as the user meant them."""

import re
from collections import Counter
from collections.abc import Iterator

from samestep._data.examples import Example, RowFormat
from samestep._data.messages import is_written_out
from samestep._data.rows import Row, cell, fold
from samestep._data.template_columns import has_other_tools

# What a spreadsheet's number formats make of an answer, and the math checker does not undo.
_FORMATS = {
    re.compile(r"(?!-?[1-9]\d{0,2},\d{3}$)-?\d+([.\s]\d{3})*,\d+"): "a decimal comma",
    re.compile(r"-?\d{1,3}( \d{3})+(\.\d+)?|-?\d{1,3}(\.\d{3}){2,}"): "grouped thousands",
    re.compile(r"\(\d+(\.\d+)?\)|\d[\d,.]*-"): "an accountant's minus sign",
    re.compile(r"#[A-Z0/]+[!?]?|[Nn]/[Aa]"): "a cell's error in place of a value",
}


class RowWarnings:
    def __init__(self, is_table: bool) -> None:
        self._is_table = is_table
        self._spellings: dict[str, str] = {}  # Each column's first spelling, by its folded name.
        self._first_rows: dict[str, int] = {}
        self._counts: Counter[str] = Counter()

    def check(self, index: int, row: Row, row_format: RowFormat, example: Example) -> None:
        for warning in (*self._about(row_format.question(row), example), *_unseen(row, row_format)):
            self._first_rows.setdefault(warning, index)
            self._counts[warning] += 1

    def found(self) -> list[tuple[int, str]]:
        """Each warning's first row, and what to say after its place."""
        more = {warning: f" and {n - 1:,} more" * (n > 1) for warning, n in self._counts.items()}
        return [(row, f"{more[warning]}: {warning}") for warning, row in self._first_rows.items()]

    def _about(self, question: object, example: Example) -> Iterator[str]:
        if is_written_out(question):
            yield "the messages are written out as text, which the model sees. Save them as JSONL."
        if self._is_table and example.env_name == "math":
            for pattern, feature in _FORMATS.items():
                if pattern.fullmatch(example.answer.strip()):
                    yield f"if the answer has {feature}, it is misread. Write numbers as -1234.5."
        if example.env_name != "math":
            for name in example.columns:
                first = self._spellings.setdefault(fold(name), name)
                if first not in example.columns:
                    yield f"rewards get {name!r} and {first!r} as two columns. Spell them alike."


def _unseen(row: Row, row_format: RowFormat) -> Iterator[str]:
    """Parts of a row that the model is not shown, though the user may expect it to be."""
    use = row_format.last_reply(row)
    if use == "hidden":
        yield (
            "the last message is the assistant's and may be the solution, so the model never sees "
            "it. To have the model continue it, put the messages in a column called prompt."
        )
    if use == "answer" and row_format.question(row) is cell(row, "prompt"):
        yield (
            "the last message is the assistant's, and is taken as the answer since the row has no "
            "other. To have the model continue it, give the row an answer, or set output_key."
        )
    if has_other_tools(row):
        yield "the column 'tools' holds no JSON schemas, so the model is not shown it."
